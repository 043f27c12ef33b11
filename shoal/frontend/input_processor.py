"""From a user's prompt and settings to engine requests. Python and HTTP share this one path."""

import operator
import random
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from shoal.engine.messages import (
    Grammar,
    Image,
    Limits,
    LoraRequest,
    Request,
    Sampling,
    ThinkingBudget,
)
from shoal.engine.sampling.grammar_errors import complaint
from shoal.errors import ContextLengthError, RequestError, ShoalError
from shoal.frontend.grammar.compiler import MAX_GRAMMAR_BYTES, GrammarCompiler, answer_rules
from shoal.frontend.output_state import OutputState, Splitter
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.files import read_json
from shoal.models.pooling import Task

Prompt = str | Sequence[int]

# Clients such as LiteLLM recognise this error by its opening words.
_TOO_LONG = "This model's maximum context length"
_NOT_A_PROMPT = "must be text or a list of token ids"
_GREEDY_BELOW = 1e-5  # temperature
_USUAL_TOKEN_LENGTH = 4  # in characters
_MAX_TEXT_BYTES = 2 << 20
_TEXT_BYTES_PER_TOKEN = 8  # of a long context, which raises that limit
_KEPT_WORD_LISTS = 8  # since each of a request's prompts needs the same
_TASKS = {"generate": "generate text", "embed": "embed", "score": "rerank"}
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class InputProcessor:
    """Validates and tokenises requests. A bad one raises `RequestError`."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer | None, limits: Limits, seed: int | None = None
    ) -> None:
        """`seed` decides the seeds of the requests that have none."""
        self.limits = limits
        self.tokenizer = tokenizer
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self.compiler = GrammarCompiler(folder, lambda: tokenizer)
        self._bad_words = lru_cache(_KEPT_WORD_LISTS)(self._encode_bad_words)
        generation = read_json(folder / "generation_config.json", optional=True)
        self._defaults = _read_defaults(generation, folder)
        self._eos_ids = read_eos_ids(folder)
        if self.tokenizer and self.tokenizer.eos_id is not None:
            self._eos_ids.add(self.tokenizer.eos_id)

    def check_task(self, task: Task) -> None:
        if task not in self.limits.tasks:
            can = " and ".join(_TASKS[each] for each in self.limits.tasks)
            raise RequestError("model", f"this model can't {_TASKS[task]}; it can only {can}")

    def lora(self, name: object) -> LoraRequest:
        """The adapter that has this name in `lora_modules`."""
        if not (found := [each for each in self.limits.loras if each.name == name]):
            known = ", ".join(repr(each.name) for each in self.limits.loras) or "none"
            raise RequestError(
                None, f"no adapter is called {name!r:.200}; lora_modules has {known}"
            )
        return found[0]

    def encode(self, prompt: Prompt, params: SamplingParams | None = None) -> list[int]:
        if isinstance(prompt, str):
            return self.encode_text("prompt", prompt, params, add_special_tokens=True)
        try:
            prompt = self._truncated(prompt, params)
            self._check_length("prompt", len(prompt))
        except TypeError:
            raise RequestError("prompt", _NOT_A_PROMPT) from None
        return self.read_ids("prompt", prompt)

    def read_ids(self, field: str, given: Any) -> list[int]:
        try:
            tokens = list(map(operator.index, given))
        except TypeError:
            raise RequestError(field, _NOT_A_PROMPT) from None
        self.check_ids(field, tokens)
        return tokens

    def encode_text(
        self, field: str, text: str, params: SamplingParams | None, *, add_special_tokens: bool
    ) -> list[int]:
        """`params` may overrule `add_special_tokens`, and ask for truncation."""
        tokenizer = self.tokenizer_for(field)
        if not text:
            raise RequestError(field, "must not be empty")
        _as_utf8(field, text)
        if params and params.add_special_tokens is not None:
            add_special_tokens = params.add_special_tokens
        if params and params.truncate_prompt_tokens:
            self.check_text(field, [text])
        else:
            self._check_beginning(field, text)
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(kept := self._truncated(tokens, params)) < len(tokens):
            # Many models fail without their BOS, so that outlasts truncation.
            has_bos = add_special_tokens and tokenizer.encode("")[:1] == tokens[:1]
            tokens = [*(tokens if has_bos else kept)[:1], *kept[1:]]
        self._check_length(field, len(tokens))
        self.check_ids(field, tokens)
        return tokens

    def open_answers(
        self,
        prompt: list[int],
        params: SamplingParams,
        default_length: int | None = None,
        *,
        images: tuple[Image, ...] = (),
        grammar: Grammar | None = None,
        thinking_budget: ThinkingBudget | None = None,
        shown_ids: frozenset[int] = frozenset(),
        new_splitter: Callable[[], Splitter | None] = lambda: None,
    ) -> list[OutputState]:
        """`params.n` empty answers, each with the request that will fill it.

        Without `max_tokens` from the user or the model, an answer may run to `default_length`
        tokens, or else to the end of the context. A `grammar` replaces that of `params`.
        `shown_ids` and the splitters are each `OutputState`'s.
        """
        self.check_task("generate")
        self.check_ids("logit_bias", params.logit_bias)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("allowed_token_ids", params.allowed_token_ids or ())
        if params.thinking_token_budget >= 0:
            raise RequestError("thinking_token_budget", "only a chat has reasoning to bound")
        if params.stop:
            self.tokenizer_for("stop")
        max_tokens = self._max_tokens(len(prompt), params.max_tokens, default_length)
        if params.min_tokens > max_tokens:
            raise RequestError("min_tokens", f"is over the answer's limit of {max_tokens} tokens")
        bad_words = self._bad_words(tuple(params.bad_words)) if params.bad_words else []
        grammar = grammar or self.grammar_of(params)
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not grammar else self._eos_ids
        )
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % (1 << 64)
        origin = uuid.uuid4().hex
        requests = (
            Request(
                f"{origin}-{choice}",
                prompt,
                max_tokens,
                self._sampling(params, seed, choice),
                stop_ids,
                params.logprobs,
                params.prompt_logprobs,
                origin,
                params.cache_salt,
                grammar=grammar,
                min_tokens=params.min_tokens,
                allowed_token_ids=params.allowed_token_ids,
                bad_words=bad_words,
                thinking_budget=thinking_budget,
                images=images,
            )
            for choice in range(params.n)
        )
        return [
            OutputState(request, params, self.tokenizer, shown_ids, new_splitter())
            for request in requests
        ]

    def grammar_of(self, params: SamplingParams) -> Grammar | None:
        if not params.constraint:
            return None
        return self.grammar(params.constraint, ["start: answer", *answer_rules(params)])

    def grammar(self, field: str, rules: Iterable[str]) -> Grammar:
        """From lines of Lark. It is compiled here too, so that a bad one is refused at once."""
        self.tokenizer_for(field)
        if not (end_ids := self._end_ids()):
            raise RequestError(field, "this model has no end token, so it couldn't stop")
        lines, size = [], 0
        for rule in rules:  # each takes work to make
            lines.append(rule)
            if (size := size + len(rule)) > MAX_GRAMMAR_BYTES:
                raise RequestError(field, f"is over {MAX_GRAMMAR_BYTES >> 20} MiB as a grammar")
        grammar = Grammar("\n".join(lines), end_ids)
        if (matcher := self.compiler.compile(grammar)).is_error():
            raise RequestError(field, f"is not supported: {complaint(matcher)}")
        return grammar

    def prepare_grammars(self) -> None:
        """Indexes the vocabulary ahead of time, so that the first grammar stalls no stream."""
        self.compiler.prepare(self._end_ids())

    def may_begin_with(self, grammar: Grammar, character: str) -> bool:
        token = self.tokenizer_for("prompt").encode(character, add_special_tokens=False)[-1:]
        return bool(self.compiler.compile(grammar).deep_copy().validate_tokens(token))

    def tokenizer_for(self, field: str) -> Tokenizer:
        if not self.tokenizer:
            raise RequestError(field, "this model has no tokenizer, so it takes token ids only")
        return self.tokenizer

    def check_text(self, field: str, texts: Iterable[str]) -> None:
        """Bounds the text that a request has tokenised, where the context doesn't bound it."""
        most = max(_MAX_TEXT_BYTES, self.limits.max_model_len * _TEXT_BYTES_PER_TOKEN)
        if sum(len(_as_utf8(field, text)) for text in texts) > most:
            raise RequestError(field, f"a request may have at most {most:,} bytes of text")

    def check_ids(self, field: str, tokens: Iterable[int]) -> None:
        size = self.limits.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise RequestError(field, f"token id {token} is outside 0 to {size - 1}")

    def _end_ids(self) -> tuple[int, ...]:
        size = self.tokenizer.size if self.tokenizer else 0
        return tuple(sorted(token for token in self._eos_ids if 0 <= token < size))

    def _encode_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """Each word's tokens, both at the start of a text and after a space."""
        spellings = (space + (word.lstrip() or word) for word in words for space in ("", " "))
        encode = partial(self.tokenizer_for("bad_words").encode, add_special_tokens=False)
        return list(filter(None, map(encode, spellings)))

    def _truncated(self, tokens: Sequence[int], params: SamplingParams | None) -> Sequence[int]:
        if not params or not (most := params.truncate_prompt_tokens):
            return tokens
        if most == -1:
            answer = 1 if params.max_tokens is None else params.max_tokens
            most = max(self.limits.max_model_len - answer, 1)
        return tokens[-most:] if params.truncation_side == "left" else tokens[:most]

    def _check_beginning(self, field: str, text: str) -> None:
        """Refuse a text that is far too long, having tokenised little more of it than would fit."""
        tokenizer, most = self.tokenizer_for(field), self.limits.max_model_len
        detail = f"the prompt has {len(text)} characters"
        if len(text) > most * tokenizer.longest_token:
            raise self.too_long(field, detail)
        size = 2 * _USUAL_TOKEN_LENGTH * most
        while 2 * size < len(text):
            # A word that is cut may take a token for each of its bytes, of which UTF-8 has up to 4.
            if len(tokenizer.encode(text[:size])) > most + 4 * tokenizer.longest_token:
                raise self.too_long(field, detail)
            size *= 2

    def _sampling(self, params: SamplingParams, seed: int, choice: int) -> Sampling:
        chosen: dict[str, Any] = dict(_NEUTRAL)
        for source in (self._defaults, params):
            chosen |= source.model_dump(include=set(_NEUTRAL), exclude_none=True)
        chosen["top_k"] = max(chosen["top_k"], 0)
        if chosen["temperature"] < _GREEDY_BELOW or chosen["top_k"] == 1 or chosen["top_p"] == 0:
            chosen["temperature"] = 0
        return Sampling(
            seed=seed,
            choice=choice,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias,
            vocabulary=self.tokenizer.size if self.tokenizer else None,
            **chosen,
        )

    def _max_tokens(self, prompt_length: int, asked: int | None, default: int | None) -> int:
        room = self.limits.max_model_len - prompt_length
        if asked is None and room > 0:
            return min(room, self._defaults.max_tokens or default or room)
        if asked is None or asked > room:
            detail = f"the prompt has {prompt_length} and the answer needs {asked or 1}"
            raise self.too_long("max_tokens", detail, prompt_length + (asked or 1))
        return asked

    def _check_length(self, field: str, length: int) -> None:
        if not length:
            raise RequestError(field, "must not be empty")
        if length > self.limits.max_model_len:
            raise self.too_long(field, f"the prompt has {length}", length)

    def too_long(self, field: str, detail: str, needed: int | None = None) -> RequestError:
        limit = f"{_TOO_LONG} is {self.limits.max_model_len} tokens"
        error = ContextLengthError(field, f"{limit}, but {detail}")
        error.needed, error.limit = needed, self.limits.max_model_len
        return error


def _as_utf8(field: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(field, f"character {error.start} is not valid Unicode") from None


def _read_defaults(generation: dict[str, Any], folder: Path) -> SamplingParams:
    settings = {key: generation.get(key) for key in _NEUTRAL}
    if generation.get("do_sample") is False:
        settings["temperature"] = 0
    try:
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **settings)
    except RequestError as error:
        raise ShoalError(f"{folder / 'generation_config.json'}: {error}") from None


def read_eos_ids(folder: Path) -> set[int]:
    """The end-of-sequence ids in the model's configs. Its tokenizer may have one more."""
    generation = read_json(folder / "generation_config.json", optional=True)
    ids: list[object] = []
    model = read_json(folder / "config.json")
    for config in (generation, model, model.get("text_config") or {}):
        listed = config.get("eos_token_id")
        ids += listed if isinstance(listed, list) else [listed]
    return {token for token in ids if isinstance(token, int)}
