"""OpenAI's Responses API."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from shoal.errors import RequestError, ShoalError
from shoal.frontend.chat.blocks import Block
from shoal.frontend.chat.chat import Chat
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.output_state import OutputState
from shoal.frontend.sampling_params import FAIL_FAST, validate
from shoal.protocols.content_blocks import CHOICES_ONLY_KEYS, BlocksCall
from shoal.protocols.errors import status_of
from shoal.protocols.fields import Json, effort_variables, refuse, sampling_params, schema_of
from shoal.protocols.response_input import ResponseStore, as_messages, whole_input
from shoal.protocols.response_output import OutputItem
from shoal.protocols.response_tools import chat_choice, declared_tools, echoed_tools

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "top_p",
)


class Reasoning(BaseModel):
    """A request's `reasoning` options."""

    effort: str | None = None


class ResponseBody(BaseModel):
    """The keys of a Responses request, beside those of `SamplingParams`."""

    input: Any = []
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    text: Json = {}
    reasoning: Reasoning = Reasoning()
    tools: Annotated[list[Json], FAIL_FAST] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"


class ModelResponse(BlocksCall):
    """One call to `/v1/responses`. Without a `store`, it keeps nothing and recalls nothing."""

    id_prefix = "resp_"
    aliases = {"messages": "input", "max_tokens": "max_output_tokens", "json_schema": "text"}  # noqa: RUF012

    def __init__(
        self,
        fields: Json,
        chat: Chat,
        model: str,
        request_id: str,
        store: ResponseStore | None = None,
    ) -> None:
        self._store, self._numbers = store, count()
        self._items: list[OutputItem] = []
        super().__init__(fields, chat, model, request_id)

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        refuse(fields, {"background": (False,), "top_logprobs": (0,), **CHOICES_ONLY_KEYS})
        for key in fields.keys() & {"conversation", "prompt"}:
            raise RequestError(key, "is not supported; send the items, or previous_response_id")
        body = validate(ResponseBody, fields)
        schema = schema_of(body.text.get("format"), "text")
        overrides = {} if schema is None else {"json_schema": schema}
        length = fields.get("max_output_tokens", fields.get("max_tokens"))
        params = sampling_params(fields, max_tokens=length, **overrides)
        previous, takes_images = body.previous_response_id, chat.processor.limits.takes_images
        items = whole_input(body.input, previous, self._store, takes_images=takes_images)
        declared = declared_tools(body.tools, items)
        request = ChatRequest.read(
            as_messages(body.instructions, items),
            [each.tool for each in declared],
            chat_choice(body.tool_choice, declared),
            body.parallel_tool_calls,
            effort_variables(body.reasoning.effort, fields),
        )
        if body.truncation == "auto":
            request = chat.truncated(request, params)
        [self._reply] = chat.open_replies(request, params, self.id)
        self.is_streamed = body.stream
        self.is_stored = bool(body.store and self._store and self._store.is_on)
        self._input = items if self.is_stored else []
        self._tools = {each.tool.name: each for each in declared}
        self._settings = {key: fields.get(key) for key in _ECHOED} | {
            "tools": echoed_tools(body.tools),
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "truncation": body.truncation,
        }
        return [self._reply.answer]

    def save(self) -> None:
        """Keeps a response that `is_stored`, once its answer is finished. It blocks."""
        response = self._finished
        assert self._store
        response["store"] = self._store.put(response, [*self._input, *response["output"]])

    def whole(self) -> Json:
        return self._finished

    def last_events(self) -> list[Json]:
        return [{"type": f"response.{self._finished['status']}", "response": self._finished}]

    def idle_events(self) -> list[Json]:
        """Codex's idle timer is reset by events, and not by comments."""
        return self._begin_once() or [self._progress("in_progress")]

    def error_events(self, error: ShoalError) -> list[Json]:
        """OpenAI's client raises on the event that has an `error`, and Codex reads the last."""
        body = self.error_body(error)
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        failed = {"type": "response.failed", "response": self._unfinished() | failure}
        return [*self._begin_once(), body["error"] | body | {"type": "error"}, failed]

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def _begin(self) -> Iterator[Json]:
        return map(self._progress, ("created", "in_progress"))

    def _progress(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self._unfinished()}

    def _open(self, index: int, block: Block) -> Iterator[Json]:
        return self._item(index).opened()

    def _grow(self, index: int, block: Block, text: str) -> Iterator[Json]:
        return self._item(index).grown(text)

    def _close(self, index: int, block: Block) -> Iterator[Json]:
        return self._item(index).closed(self._status(block))

    def _item(self, index: int) -> OutputItem:
        if index == len(self._items):
            block = self._reply.blocks[index]
            self._items.append(OutputItem(self.id, index, block, self._tools.get(block.name)))
        return self._items[index]

    def _status(self, block: Block | None = None) -> str:
        is_cut = self._reply.answer.whole.finish_reason == "length"
        if block:
            is_cut = block.is_cut or (is_cut and block is self._reply.blocks[-1])
        return "incomplete" if is_cut else "completed"

    def _unfinished(self) -> Json:
        header = {"id": self.id, "object": "response", "created_at": self.created}
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        state = {
            **self.model_keys(),
            "status": "in_progress",
            "output": [],
            "store": self.is_stored,
        }
        return header | state | unknown | self._settings

    @cached_property
    def _finished(self) -> Json:
        if not self.is_streamed:
            self._reply.read(self._reply.answer.whole)
        usage, status, blocks = self.usage(), self._status(), self._reply.blocks
        why_cut = None if status == "completed" else {"reason": "max_output_tokens"}
        cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        return self._unfinished() | {
            "status": status,
            "incomplete_details": why_cut,
            "output": [self._item(i).whole(self._status(each)) for i, each in enumerate(blocks)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cache,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
