"""OpenAI's completions: plain prompts, which evaluation tools also have scored."""

from itertools import accumulate
from typing import Any

from shoal.chat.chat import Chat
from shoal.engine.answer import Answer, Delta, TextDecoder
from shoal.engine.frontend import Prompt
from shoal.engine.messages import TokenLogprob
from shoal.engine.params import TopCount
from shoal.errors import RequestError
from shoal.router.dialects.choices import Choices, ChoicesBody, finite
from shoal.router.dialects.fields import Json, parse, refuse

MAX_ANSWERS = 1024  # prompts times n
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(ChoicesBody):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None


class Completion(Choices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _read(self, fields: Json, chat: Chat) -> list[Answer]:
        refuse(fields, {"tools": ([],)})
        body = parse(CompletionBody, fields)
        scored = body.logprobs if body.echo else None
        params = self._read_shared(
            body, fields, chat, logprobs=body.logprobs, prompt_logprobs=scored
        )
        prompts = _as_prompts(body.prompt)
        if len(prompts) * params.n > MAX_ANSWERS:
            raise RequestError("prompt", f"the number of prompts times n is over {MAX_ANSWERS}")
        # Each choice's prompt as it was sent, if that is to be repeated.
        self._echoed = [prompt for prompt in prompts for _ in range(params.n)] if body.echo else []
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice
        frontend = chat.frontend
        return [
            answer
            for tokens in map(frontend.encode, prompts)
            for answer in frontend.open_answers(tokens, params, _DEFAULT_MAX_TOKENS)
        ]

    def _content(self, index: int, delta: Delta, is_first: bool) -> Json:
        answer = self.answers[index]
        text, tokens = delta.text, delta.token_ids
        entries: list[TokenLogprob | None] = list(delta.logprobs)
        offsets: list[int] = []
        if self._echoed and is_first:
            echo, offsets = self._echo(answer.request.prompt, self._echoed[index])
            self._echo_lengths[index] = len(echo)
            text, tokens = echo + text, answer.request.prompt + tokens
            entries = [None, *answer.prompt_logprobs, *entries]
        if answer.request.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets += [self._echo_lengths.get(index, 0) + offset for offset in delta.text_offsets]
        logprobs = {
            "tokens": [self._text(token) for token in tokens],
            "token_logprobs": [entry and finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, tokens: list[int], as_sent: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token begins."""
        decoder = TextDecoder(self._tokenizer)
        pieces = [decoder.add(token) for token in tokens]
        starts = accumulate(map(len, pieces[:-1]), initial=0)
        decoded = "".join(pieces) + decoder.finish()
        if not isinstance(as_sent, str):
            return decoded, list(starts)
        added = max(decoded.rfind(as_sent), 0)  # the tokenizer's BOS, which isn't echoed
        return as_sent, [min(max(start - added, 0), len(as_sent)) for start in starts]

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            top.setdefault(self._text(token), finite(logprob))  # of look-alikes, the likeliest
        return top


def _as_prompts(prompt: Any) -> list[Prompt]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_batch else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise RequestError("prompt", "must be text, a list of token ids, or a list of either")
    return list(prompts)
