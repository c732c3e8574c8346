"""The HTTP server, on loopback. A request's key tells which episode it belongs to."""

import asyncio
import json
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from steadyrl.core.agent import MAX_WORKERS
from steadyrl.core.text import excerpt
from steadyrl.rollout.endpoint.chat_completions import MODEL_NAME, ChatReply, ChatRequest, EndpointError, read_request
from steadyrl.tasks.agents.protocol import Endpoint

MAX_REQUEST_BYTES = 64 * 2**20
_IDLE_CONNECTION_SECONDS = 300
_EPISODE_OVER = "This API key belongs to no running episode. Use endpoint.api_key, which changes with each episode."

Complete = Callable[[ChatRequest, bool], Coroutine[Any, Any, ChatReply]]  # also told whether the request is a retry


class EndpointServer(ThreadingHTTPServer):
    request_queue_size = MAX_WORKERS
    block_on_close = False

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.episodes: dict[str, Callable[[ChatRequest, bool], ChatReply]] = {}  # by their keys
        threading.Thread(target=self.serve_forever, args=(0.05,), name="steadyrl-endpoint", daemon=True).start()

    @contextmanager
    def serving(self, complete: Complete) -> Iterator[Endpoint]:
        """`complete` runs on the event loop that enters this block."""
        key, loop, context = f"sk-{secrets.token_hex(24)}", asyncio.get_running_loop(), copy_context()

        def call(request: ChatRequest, is_retry: bool) -> ChatReply:
            return context.copy().run(asyncio.run_coroutine_threadsafe, complete(request, is_retry), loop).result()

        self.episodes[key] = call
        try:
            yield Endpoint(f"http://127.0.0.1:{self.server_port}/v1", key, MODEL_NAME)
        finally:
            del self.episodes[key]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """An agent that was stopped leaves a broken connection, which is no news."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: EndpointServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = _IDLE_CONNECTION_SECONDS

    def do_POST(self) -> None:
        try:
            self._answer()
        except CancelledError:
            self._send_json(401, EndpointError(_EPISODE_OVER).body())
        except EndpointError as error:
            self._send_json(error.status, error.body())

    do_GET = do_PUT = do_PATCH = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal belongs to the run."""

    def _answer(self) -> None:
        body = self._read_body()
        complete = self.server.episodes.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if complete is None:
            raise EndpointError(_EPISODE_OVER, 401, "invalid_api_key")
        route = self.command, self.path.partition("?")[0].rstrip("/")
        if route == ("GET", "/v1/models"):
            model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "steadyrl"}
            self._send_json(200, {"object": "list", "data": [model]})
            return
        if route != ("POST", "/v1/chat/completions"):
            message = f"Only POST /v1/chat/completions is served, and not {route[0]} {excerpt(route[1])}. "
            raise EndpointError(f"{message}Switch the agent to the chat completions API.", 404, "unknown_route")
        request = read_request(body)
        reply = complete(request, self.headers.get("X-Stainless-Retry-Count", "0") != "0")  # the openai client's
        if request.streams:
            events = [*map(json.dumps, reply.chunks(request.streams_usage)), "[DONE]"]
            self._send(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            self._send_json(200, reply.body())

    def _read_body(self) -> bytes:
        """One that is too large is still taken in, or its sender would see a broken connection and not the reason."""
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not (length.isdecimal() and len(length) < 12):
            self.close_connection = True
            raise EndpointError("The request needs a Content-Length.", 411)
        if int(length) <= MAX_REQUEST_BYTES:
            return self.rfile.read(int(length))
        self.close_connection = True
        self.connection.settimeout(1)
        with suppress(OSError):
            for start in range(0, min(int(length), 4 * MAX_REQUEST_BYTES), 2**20):
                self.rfile.read(min(2**20, int(length) - start))
        raise EndpointError(f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MB.", 413, "request_too_large")

    def _send_json(self, status: int, body: dict[str, Any]) -> None:
        self._send(status, "application/json", json.dumps(body))

    def _send(self, status: int, content_type: str, text: str) -> None:
        content = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
