"""HTTP plumbing: bounded bodies, event streams, and noticing that a client has left."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.errors import GenerationError, ShoalError
from shoal.frontend.output_state import Delta
from shoal.protocols import PROTOCOLS, ApiCall
from shoal.protocols.errors import RETRIES_EXHAUSTED, HttpError, status_of
from shoal.protocols.streams import EventStream

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20  # if any of the endpoint's models takes them
KEEP_ALIVE_SECONDS = 5
UNREAD_SECONDS = 60  # a client that reads nothing for this long loses its places in the queue
_DISCARD_SECONDS = 10  # for the rest of a body that was refused
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)


async def read_body(request: Request, most: int) -> bytes:
    too_large = HttpError(413, f"the request body is over {most >> 20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > most:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise too_large
    return bytes(body)


class DiscardUnread:
    """Middleware that ends an early refusal only when the client has finished sending.

    Closing a socket with unread data resets it, and the client would never see the refusal.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unread = scope["type"] == "http" and scope["method"] == "POST"
        is_ended_here = False

        async def receive_and_note() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = is_unread and message.get("more_body", False)
            return message

        async def send_unended(message: Message) -> None:
            nonlocal is_ended_here
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            is_ended_here = is_last and is_unread
            await send({**message, "more_body": True} if is_ended_here else message)

        await self._app(scope, receive_and_note, send_unended)
        if is_ended_here:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DISCARD_SECONDS):
                    while is_unread:
                        await receive_and_note()
            await send({"type": "http.response.body"})


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def route_of(scope: Scope) -> str:
    """The path, without any prefix that Serve has mounted us under."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


def error_response(request: Request, error: ShoalError) -> Response:
    """In the protocol of the request's route."""
    request.scope["error"] = error  # for the log
    protocol = PROTOCOLS.get(route_of(request.scope).removesuffix("/count_tokens"), ApiCall)
    response = json_response(protocol.error_body(error), status_of(error))
    if response.status_code == 401:
        response.headers["www-authenticate"] = "Bearer"
    if response.status_code in (429, 503):
        response.headers["retry-after"] = "2"
    is_exhausted = isinstance(error, HttpError) and error.code == RETRIES_EXHAUSTED
    if is_exhausted or isinstance(error, GenerationError):  # sending it again would harm a replica
        response.headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey it
    return response


async def send_events(
    scope: Scope, send: Send, stream: EventStream, progress: AsyncIterator[dict[int, Delta]]
) -> None:
    """Stream server-sent events, with one write for each advance, and keep-alives in silences."""
    written = time.monotonic()

    async def write(body: bytes, *, is_last: bool = False) -> None:
        nonlocal written
        if not body and not is_last:
            return await asyncio.sleep(0)  # a resumed stream may have many events to pass over
        written = time.monotonic()
        async with asyncio.timeout(UNREAD_SECONDS):
            return await send(
                {"type": "http.response.body", "body": body, "more_body": not is_last}
            )

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(written + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= written + KEEP_ALIVE_SECONDS:
                with suppress(TimeoutError):
                    await write(stream.idle())

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    keeping_alive = asyncio.create_task(keep_alive())
    try:
        async for deltas in progress:
            for piece in stream.advance(deltas):
                await write(piece)
        last = stream.end()
    except ShoalError as error:  # clients take a stream that just ends for a success
        scope["error"], last = error, stream.fail(error)
    finally:
        keeping_alive.cancel()
    await write(last, is_last=True)


class WhileConnected(Response):
    """A response made by `respond`, which is cancelled if the client leaves first."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]):
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                with suppress(TimeoutError):  # it has stopped reading, and is hung up on
                    responding.result()
        finally:
            responding.cancel()
            leaving.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
