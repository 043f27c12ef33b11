"""Who may ask: the API key, and which web pages."""

import hmac

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from shoal.protocols.errors import HttpError
from shoal.router.config import HttpConfig
from shoal.router.http.transport import error_response, route_of
from shoal.router.page import PAGE_PATHS

_PUBLIC = {"/health", *PAGE_PATHS}  # every other path needs the key
_CHANGING = ("POST", "DELETE")


def cors(config: HttpConfig) -> list[Middleware]:
    if not config.allowed_origins:
        return []
    return [
        Middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after", "x-should-retry"],
        )
    ]


class AuthMiddleware:
    """Refuses a request that lacks the API key, or comes from a page that isn't allowed."""

    def __init__(self, app: ASGIApp, config: HttpConfig) -> None:
        self._app, self._key, self._origins = app, config.api_key, set(config.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and route_of(scope) not in _PUBLIC:
            request = Request(scope)
            if not self._has_key(request.headers):
                error = HttpError(401, "the API key is missing or wrong", "invalid_api_key")
                app = error_response(request, error)
            elif request.method in _CHANGING and self._is_from_another_site(request.headers):
                error = HttpError(403, "this page's origin is not in --allowed-origins")
                app = error_response(request, error)
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if not self._key:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        key = self._key.encode()
        return any(hmac.compare_digest(each.encode("latin-1"), key) for each in offered)

    def _is_from_another_site(self, headers: Headers) -> bool:
        """Without CORS a page can't read the answer, but it could still have the work done."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site:  # browsers send it only to HTTPS and to localhost
            is_foreign = site in ("cross-site", "same-site")
        else:
            is_foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
        return is_foreign and not self._origins & {"*", origin}
