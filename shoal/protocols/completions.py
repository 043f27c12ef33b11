"""OpenAI's completions: plain prompts, which evaluation tools also have scored."""

from itertools import accumulate
from typing import Any

from shoal.engine.messages import TokenLogprob
from shoal.frontend.chat.chat import Chat
from shoal.frontend.input_processor import Prompt
from shoal.frontend.output_state import Delta, Detokenizer, OutputState
from shoal.frontend.sampling_params import TopCount, validate
from shoal.protocols.choices import ChoicesBody, ChoicesCall, as_json, finite
from shoal.protocols.fields import Json, as_prompts, refuse
from shoal.protocols.limits import check_answers, check_grammar, check_prompts

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(ChoicesBody):
    """The keys that only a plain completion has."""

    prompt: Any
    logprobs: TopCount | None = None


class Completion(ChoicesCall):
    """One call to `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        refuse(fields, {"tools": ([],)})
        body = validate(CompletionBody, fields)
        tops = (body.prompt_logprobs, body.logprobs if body.echo else None)
        scored = max((top for top in tops if top is not None), default=None)
        params = self._read_shared(body, fields, chat, body.logprobs, scored)
        prompts, processor = as_prompts("prompt", body.prompt), chat.processor
        check_answers(params, len(prompts))
        if len(prompts) > 1:
            processor.check_text("prompt", (each for each in prompts if isinstance(each, str)))
        encoded = [processor.encode(prompt, params) for prompt in prompts]
        check_prompts(params, list(map(len, encoded)), is_echoed=body.echo)
        check_grammar(grammar := processor.grammar_of(params), len(prompts) * params.n)
        if params.truncate_prompt_tokens:  # only what is left is repeated
            prompts = list(encoded)
        # Each choice's prompt as it was sent, if that is to be repeated.
        self._echoed = [prompt for prompt in prompts for _ in range(params.n)] if body.echo else []
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice
        answers = []
        for tokens in encoded:
            answers += processor.open_answers(tokens, params, _DEFAULT_MAX_TOKENS, grammar=grammar)
        return answers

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
        content = {"text": text, "logprobs": None} | self._prompt_logprobs(answer)
        if (top := answer.request.logprobs) is None:
            return content
        offsets += [self._echo_lengths.get(index, 0) + offset for offset in delta.text_offsets]
        logprobs = {
            "tokens": [self._text(token) for token in tokens],
            "token_logprobs": [entry and finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and as_json(self._top(entry, top)) for entry in entries],
            "text_offset": offsets,
        }
        return content | {"logprobs": logprobs}

    def _echo(self, tokens: list[int], as_sent: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token begins."""
        decoder = Detokenizer(self._tokenizer)
        pieces = [decoder.add(token) for token in tokens]
        starts = accumulate(map(len, pieces[:-1]), initial=0)
        decoded = "".join(pieces) + decoder.finish()
        if not isinstance(as_sent, str):
            return decoded, list(starts)
        added = max(decoded.rfind(as_sent), 0)  # the tokenizer's BOS, which isn't echoed
        return as_sent, [min(max(start - added, 0), len(as_sent)) for start in starts]

    def _top(self, entry: TokenLogprob, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top[:count], (entry.token_id, entry.logprob)):
            top.setdefault(self._text(token), finite(logprob))  # of look-alikes, the likeliest
        return top
