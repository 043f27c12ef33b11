"""Streams that any gateway can continue, from the request and the id of an event.

Such a stream's events depend on its tokens alone: each token is read by itself, and the answers
take turns. So a gateway that runs the request again counts off the events that the client has.
"""

import base64
import hashlib
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice
from typing import Annotated, Self

import msgspec
from pydantic import BaseModel

from shoal.errors import RequestError
from shoal.frontend.output_state import Delta
from shoal.frontend.sampling_params import validate
from shoal.protocols.base import ApiCall
from shoal.protocols.errors import HttpError
from shoal.protocols.fields import Json
from shoal.protocols.streams import KEEP_ALIVE, EventStream

HEADER = "Last-Event-ID"
_TOKENS_IN_A_PIECE = 256

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Options(BaseModel):
    """The key of `stream_options` that every protocol takes."""

    resumable: bool | None = None


class EventId(msgspec.Struct, frozen=True, array_like=True):
    """All that a gateway needs beside the request, to go on after an event."""

    call: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]  # its id, after the prefix
    created: Count
    seed: Count  # of the first prompt's answers
    digest: bytes  # of the request, in part
    weight_version: Count = 0
    replica: str = ""  # that may still have the tokens
    number: Count = 0  # of the event, from 1
    checksum: Count = 0  # of the tokens up to it

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self | None:
        if not (header := headers.get(HEADER)):
            return None
        try:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(header + "=="), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise RequestError(HEADER, "is not the id of one of this server's events") from None

    def call_id(self, new_id: str) -> str:
        """The call's first id, with the prefix that `new_id` has."""
        return new_id[:-32] + self.call.hex()

    def __bytes__(self) -> bytes:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).rstrip(b"=")


class ResumableStream(EventStream):
    """Gives each event an id, and leaves out those up to `after`."""

    def __init__(self, call: ApiCall, fields: Json, after: EventId | None) -> None:
        """It settles the answers' seeds, so make it before they begin. That may take long."""
        super().__init__(call)
        self.after = after
        self.replica: Callable[[], str] = lambda: ""  # names the one that has its answers now
        seed = after.seed if after else call.answers[0].request.sampling.seed
        if "seed" not in fields:
            _reseed(call, seed)
        digest = _digest(call, fields)
        if after and after.digest != digest[:6]:
            message = "is from a stream with another body, prompt or adapter; send the same request"
            raise HttpError(409, f"{HEADER}: {message}", "stream_mismatch", HEADER)
        if after:
            call.created = after.created
        for index, answer in enumerate(call.answers):
            answer.request = replace(answer.request, stream_key=f"{digest.hex()}/{index}")
        name = bytes.fromhex(call.id.removeprefix(call.id_prefix))
        self._start = EventId(name, call.created, seed, digest[:6])
        self._number = self._checksum = 0
        self._unread = [deque[Delta]() for _ in call.answers]
        self._turns = deque(range(len(call.answers)))  # the unfinished answers, the next first

    def advance(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        for index, delta in deltas.items():
            self._unread[index] += delta.by_token()
        tokens = self._take_turns()
        while piece := list(islice(tokens, _TOKENS_IN_A_PIECE)):
            yield b"".join(piece)

    def idle(self) -> bytes:
        return KEEP_ALIVE  # an event would change the count

    def end(self) -> bytes:
        last = self._numbered(self._call.last_events())
        if self.after and self._number < self.after.number:
            raise _diverged()
        return last + self._call.ending

    def _take_turns(self) -> Iterator[bytes]:
        """Each token's events."""
        while self._turns and self._unread[self._turns[0]]:
            delta = self._unread[index := self._turns.popleft()].popleft()
            if not delta.finish_reason:
                self._turns.append(index)
            self._checksum = zlib.crc32(msgspec.msgpack.encode(delta.token_ids), self._checksum)
            yield self._numbered(self._call.events({index: delta}))

    def _numbered(self, events: list[Json]) -> bytes:
        written, after = b"", self.after or self._start
        for frame in map(self._call.frame, events):  # skipped ones too, since a protocol may count
            self._number += 1
            if self._number > after.number:
                written += b"id: %b\n%b" % (bytes(self._event_id()), frame)
            elif self._number == after.number and self._checksum != after.checksum:
                raise _diverged()
        return written

    def _event_id(self) -> EventId:
        return msgspec.structs.replace(
            self._start,
            weight_version=self._call.answers[0].weight_version,
            replica=self.replica(),
            number=self._number,
            checksum=self._checksum,
        )


def open_stream(call: ApiCall, fields: Json, after: EventId | None) -> EventStream | None:
    """None if the call isn't streamed."""
    options = fields.get("stream_options")
    if call.is_streamed and isinstance(options, dict) and validate(_Options, options).resumable:
        return ResumableStream(call, fields, after)
    if after:
        raise RequestError(HEADER, "needs stream and stream_options.resumable to be true")
    return EventStream(call) if call.is_streamed else None


def _reseed(call: ApiCall, seed: int) -> None:
    """One seed stands for those of all its prompts."""
    for offset, (_, answers) in enumerate(groupby(call.answers, lambda each: each.request.origin)):
        for answer in answers:
            sampling = replace(answer.request.sampling, seed=(seed + offset) % (1 << 64))
            answer.request = replace(answer.request, sampling=sampling)


def _digest(call: ApiCall, fields: Json) -> bytes:
    """The body isn't enough: a template may write the date, and a URL's image may change."""
    digest = hashlib.sha256(json.dumps([call.id, fields], sort_keys=True).encode())
    for request in (answer.request for answer in call.answers):
        if not request.sampling.choice:
            inputs = (request.prompt, request.image_digests, request.lora_digest)
            digest.update(msgspec.msgpack.encode((*inputs, request.sampling.seed)))
    return digest.digest()


def _diverged() -> HttpError:
    message = "this stream can't be continued, since its tokens came out differently this time"
    return HttpError(409, f"{message}; send the request again without {HEADER}", "stream_diverged")
