"""The routes of the Hugging Face hub that an upload takes, on loopback, after its API reference and Git LFS's."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

TOKEN = "hf_" + "a" * 30


@contextmanager
def hub():
    state = SimpleNamespace(files={}, objects={}, created=[], commits_fail=False)
    server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"state": state}))
    state.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield state
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_allowed = self.command == "PUT" or self.headers["Authorization"] == f"Bearer {TOKEN}"
        status, reply = self._answer(self.path.partition("?")[0], body) if is_allowed else (401, {"error": "No token"})
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass

    def _answer(self, route, body):
        state = self.state
        if route == "/api/repos/create":
            state.created.append(json.loads(body))
            return 200, {"url": f"{state.url}/me/{state.created[-1]['name']}"}
        if "/tree/" in route:
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0" * 40} for path in state.files]
        if "/preupload/" in route:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if route.endswith("/info/lfs/objects/batch"):
            actions = {"upload": {"href": f"{state.url}/storage"}}
            return 200, {
                "transfer": "basic",
                "objects": [one | {"actions": actions} for one in json.loads(body)["objects"]],
            }
        if route == "/storage":
            state.objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if "/commit/" in route and not state.commits_fail:
            for line in map(json.loads, body.splitlines()):
                match line["key"], line["value"]:
                    case "file", file:
                        state.files[file["path"]] = base64.b64decode(file["content"])
                    case "lfsFile", file:
                        state.files[file["path"]] = state.objects[file["oid"]]
                    case "deletedFile", file:
                        del state.files[file["path"]]
            return 200, {"commitOid": "1" * 40, "commitUrl": f"{state.url}/me/model/commit/{'1' * 40}"}
        return 403, {"error": "Storage limit reached"}
