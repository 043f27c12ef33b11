"""Pictures as clients send them, and a web server that has some."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def file_of(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(image):
    """Of a Pillow image, or of a file's bytes."""
    file = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(image):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """Of texts, Pillow images, files' bytes and ready parts."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return given if isinstance(given, dict) else image_part(given)

    return {"role": "user", "content": list(map(part, parts))}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        with suppress(ConnectionError):
            self.server.pages.get(self.path.partition("?")[0], reply(b"", 404))(self)

    def log_message(self, *_):
        pass


def reply(body, status=200, **headers):
    """`body` is bytes, or else an iterable of them, which is sent with no length."""

    def send(handler):
        handler.send_response(status)
        length = {"content_length": len(body)} if isinstance(body, bytes) else {}
        for name, value in (length | headers).items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        for piece in [body] if length else body:
            handler.wfile.write(piece)

    return send


@contextmanager
def web_server():
    """Fill its `pages` with a `reply` for each path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.pages, server.requests = {}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
