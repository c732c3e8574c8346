"""A toy desktop with Windows Agent Arena's routes, in place of a virtual machine: python server.py 5001"""

import io
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from PIL import Image, ImageDraw

ICONS = {"notepad": (0, 0, 128, 256), "paint": (128, 0, 256, 256)}
windows = set()


class Desktop(BaseHTTPRequestHandler):
    def do_GET(self):  # /screenshot
        screen = Image.new("RGB", (256, 256), "teal")
        draw = ImageDraw.Draw(screen)
        for name, box in ICONS.items():
            draw.rectangle(box, fill="white" if name in windows else None, outline="black")
            draw.text((box[0] + 20, 120), name, fill="black", font_size=20)
        screen.save(png := io.BytesIO(), "PNG")
        self._reply(png.getvalue())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/evaluate":
            self._reply(json.dumps({"score": float(windows == {request["evaluator"]["expected"]})}).encode())
            return
        # /execute_windows. A real machine runs the command; this one knows two.
        click = re.search(r"click\((\d+), (\d+)\)", request["command"])
        if click:
            windows.update(name for name, box in ICONS.items() if box[0] <= int(click[1]) < box[2])
        elif "taskkill" in request["command"]:
            windows.clear()
        self._reply(b'{"output": ""}')

    def _reply(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


HTTPServer(("127.0.0.1", int(sys.argv[1])), Desktop).serve_forever()
