"""The page at `/`. It holds no state, so needs no key: it asks for one when the API does."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_ASSETS = [e.name for e in files(__name__).iterdir() if e.name.endswith((".js", ".css", ".svg"))]
PAGE_PATHS = {"/": "index.html"} | {f"/page/{name}": name for name in _ASSETS}

_HEADERS = {
    # Were some text ever taken for markup, it could still run nothing, and reach nowhere.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> list[Route]:
    return [Route(path, partial(_send, name)) for path, name in PAGE_PATHS.items()]


async def _send(name: str, _: Request) -> Response:
    content = files(__name__).joinpath(name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])
