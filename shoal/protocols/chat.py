"""OpenAI's chat completions, with the keys that vLLM adds."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt

from shoal.engine.messages import TokenLogprob
from shoal.errors import RequestError
from shoal.frontend.chat.blocks import BlockDelta
from shoal.frontend.chat.chat import Chat, Reply
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.output_state import Delta, OutputState
from shoal.frontend.sampling_params import TopCount, validate
from shoal.protocols.choices import ChoicesBody, ChoicesCall, as_json, finite
from shoal.protocols.fields import Json, effort_variables
from shoal.protocols.limits import check_grammar, check_prompts


class ConversationBody(BaseModel):
    """The keys that make the prompt, for a chat completion or for `/tokenize`."""

    messages: list[Any]
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(ChoicesBody):
    """The keys that shape a chat completion's reply."""

    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    include_reasoning: bool = True


def read_chat(fields: Json) -> ChatRequest:
    keys = dict(validate(ConversationBody, fields))
    variables = effort_variables(keys.pop("reasoning_effort"), fields)
    return ChatRequest.read(**keys, chat_template_kwargs=variables)


class ChatCompletion(ChoicesCall):
    """One call to `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        body = validate(ChatBody, fields)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        if body.max_completion_tokens is not None:
            fields = fields | {"max_tokens": body.max_completion_tokens}
            self.aliases = {"max_tokens": "max_completion_tokens"}
        top = body.top_logprobs if body.logprobs else None
        params = self._read_shared(body, fields, chat, top, body.prompt_logprobs)
        request = read_chat(fields)
        self._replies = chat.open_replies(request, params, self.id)
        first = self._replies[0].answer.request
        check_prompts(params, [len(first.prompt)])
        check_grammar(first.grammar, params.n)
        is_echoed = body.echo and request.messages[-1]["role"] == "assistant"
        self._echo: str = request.messages[-1]["content"] if is_echoed else ""
        self._includes_reasoning = body.include_reasoning
        return [reply.answer for reply in self._replies]

    def whole(self) -> Json:
        return super().whole() | self._prompt_logprobs(self.answers[0])

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        reply = self._replies[index]
        message = ({"role": "assistant"} if is_first else {}) | self._message(reply, delta)
        if is_first and self._echo:
            message["content"] = self._echo + (message["content"] or "")
        content: Json = {"delta" if self.is_streamed else "message": message, "logprobs": None}
        if reply.answer.request.logprobs is not None:
            positions = map(self._position, delta.logprobs)
            content["logprobs"] = {"content": list(map(as_json, positions))}
        if delta.finish_reason == "stop" and reply.has_whole_calls:
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, reply: Reply, delta: Delta) -> Json:
        pieces = reply.read(delta)
        message: Json = {"content": "".join(p.text for p in pieces if p.block.kind == "text")}
        reasoning = "".join(p.text for p in pieces if p.block.kind == "reasoning")
        if reasoning and self._includes_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [self._call(reply, p) for p in pieces if p.block.kind == "call"]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return message

    def _call(self, reply: Reply, piece: BlockDelta) -> Json:
        call: Json = {"function": {"arguments": piece.text}}
        if piece.is_first:
            call |= {"id": f"call_{piece.block.id}", "type": "function"}
            call["function"]["name"] = piece.block.name
        if self.is_streamed:
            call["index"] = sum(block.kind == "call" for block in reply.blocks[: piece.index])
        return call

    def _usage(self, generated: int | None = None) -> Json:
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self._replies)}
        return super()._usage(generated) | {"completion_tokens_details": details}

    def _position(self, entry: TokenLogprob) -> Json:
        top = [self._token(token, logprob) for token, logprob in entry.top]
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        raw = list(self._bytes(token))
        return {"token": self._text(token), "logprob": finite(logprob), "bytes": raw}
