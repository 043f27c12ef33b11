"""What every protocol does: parse one request, and write its response, whole or as events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import msgspec

from shoal.errors import RequestError, ShoalError
from shoal.frontend.chat.chat import Chat
from shoal.frontend.output_state import Delta, OutputState
from shoal.models.pooling import Task
from shoal.protocols.errors import HttpError, code_of, status_of
from shoal.protocols.fields import Json, read_priority


@dataclass(frozen=True)
class Usage:
    """A call's token counts, for its response and for the request log."""

    prompt_tokens: int
    cached_tokens: int  # of those
    completion_tokens: int


class ApiCall(ABC):
    """One API call, from its request to its response. Each protocol is a subclass."""

    id_prefix: ClassVar[str] = "req_"
    task: ClassVar[Task] = "generate"
    aliases: Mapping[str, str] = {}  # the client's name for each field that ours differs from
    ending = b""  # of a stream

    def __init__(self, fields: Json, chat: Chat, model: str, request_id: str) -> None:
        """Checks and tokenises the request, which may take long, or raise `RequestError`."""
        self.id, self.model, self.created = request_id, model, int(time.time())
        self.is_streamed = False
        try:
            self.answers = self._read(fields, chat)
        except RequestError as error:
            error.field = self.aliases.get(error.field or "", error.field)
            raise
        if priority := read_priority(fields):
            for answer in self.answers:
                answer.request = replace(answer.request, priority=priority)

    @classmethod
    def new_id(cls) -> str:
        return cls.id_prefix + uuid.uuid4().hex

    @abstractmethod
    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        """Parses the request into empty answers, with each prompt's `n` side by side."""

    @abstractmethod
    def whole(self) -> Json:
        """The response to a call that isn't streamed, once its answers are finished."""

    @abstractmethod
    def events(self, deltas: dict[int, Delta]) -> list[Json]:
        """The events for new output. None is sent sooner, which would fake a quick first token."""

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @staticmethod
    def error_body(error: ShoalError) -> Json:
        """In OpenAI's format, for a response or for an event in a stream."""
        kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
        details = {
            "message": str(error),
            "type": "rate_limit_error" if status_of(error) == 429 else kind,
            "param": error.field if isinstance(error, RequestError | HttpError) else None,
            "code": code_of(error),
        }
        return {"error": details}

    def error_events(self, error: ShoalError) -> list[Json]:
        return [self.error_body(error)]

    def idle_events(self) -> list[Json]:
        """What to send in a silence, if the protocol has an event that says nothing."""
        return []

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def model_keys(self) -> Json:
        """What answers it. Until an answer begins, the version of the weights may still change."""
        if not any(answer.has_begun for answer in self.answers):
            return {"model": self.model}
        return {"model": self.model, "weight_version": self.answers[0].weight_version}

    def usage(self) -> Usage:
        firsts = [answer for answer in self.answers if not answer.request.sampling.choice]
        return Usage(
            prompt_tokens=sum(len(answer.request.prompt) for answer in firsts),
            cached_tokens=sum(answer.cached_tokens for answer in firsts),
            completion_tokens=sum(len(answer.whole.token_ids) for answer in self.answers),
        )
