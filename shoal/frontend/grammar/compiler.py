"""Grammars that hold an answer to a schema, a pattern or a choice, in llguidance's Lark."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from shoal.engine.messages import Grammar, Request
from shoal.errors import RequestError
from shoal.frontend.grammar.json_schema import prepared
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:  # an engine starts without llguidance, and a gateway without torch
    from llguidance import LLMatcher, LLTokenizer

    from shoal.engine.engine_spec import EngineSpec

MAX_SCHEMA_BYTES = 256 << 10
MAX_GRAMMAR_BYTES = 1 << 20

# Left unbounded, a model that is unsure what to write may write spaces until its context is full.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,24}"}
# Forcing would spell out a pattern such as a{1000000000} before its first token.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
_KEPT_GRAMMARS = 64
# The compiler follows a chain of $refs by recursion, and an overflow would end the process.
_STACK_BYTES = 512 << 20
_stack_size_lock = threading.Lock()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Mapping[str, Any], field: str) -> str:
    try:
        size = len(json.dumps(dict(schema), ensure_ascii=False, separators=(",", ":")).encode())
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"the schema is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(field, f"the schema is over {MAX_SCHEMA_BYTES >> 10} KiB")
    try:
        held = prepared(schema) | {"x-guidance": _JSON_OPTIONS}
    except ValueError as error:
        raise RequestError(field, f"the schema {error}") from None
    return f"%json {json.dumps(held, separators=(',', ':'))}"


def answer_rules(params: SamplingParams) -> Iterable[str]:
    """Lines that define `answer`, for settings that have a `constraint`."""
    if params.json_schema is not None:
        return [f"answer: {json_rule(params.json_schema, 'json_schema')}"]
    if params.regex is not None:
        from llguidance import regex_to_lark

        return [f"answer: /{regex_to_lark(params.regex, 'dw')}/"]
    return ["answer: CHOICE", f"CHOICE: {' | '.join(map(literal, params.choice or ()))}"]


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and caches the latest. Any thread may use it."""

    def __init__(self, folder: Path, load_tokenizer: Callable[[], Tokenizer | None]) -> None:
        self._folder, self._load_tokenizer = folder, load_tokenizer
        self._vocabulary, self._indexing = cache(self._index), threading.Lock()
        self.compile = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @classmethod
    def of(cls, spec: "EngineSpec") -> Self:
        return cls(spec.folder, partial(Tokenizer.load, spec.folder, spec.config.trust_remote_code))

    def matcher_for(self, request: Request) -> "LLMatcher | None":
        return self.compile(request.grammar) if request.grammar else None

    def prepare(self, end_ids: tuple[int, ...]) -> None:
        """Index the vocabulary now. It holds the GIL, so a request mustn't be the cause."""
        if end_ids and (self._folder / "tokenizer.json").exists():
            with self._indexing, suppress(ValueError):  # a grammar will be told what is wrong
                self._vocabulary(end_ids)

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        """A matcher at its start, to be copied before use. Ask it whether it `is_error`."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        with self._indexing:
            vocabulary = self._vocabulary(grammar.end_ids)

        def build() -> LLMatcher:
            matcher = LLMatcher(vocabulary, _PREAMBLE + grammar.lark, log_level=0, limits=limits)
            matcher.compute_bitmask()  # only this finds that no text would match
            return matcher

        with ThreadPoolExecutor(1, "grammar") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    building = thread.submit(build)
                finally:
                    threading.stack_size(usual)
            return building.result()

    def _index(self, end_ids: tuple[int, ...]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with suppress(OSError, ValueError):  # this way spares a replica importing transformers
            text = (self._folder / "tokenizer.json").read_text("utf-8")
            return LLTokenizer(text, eos_token=list(end_ids))
        tokenizer = self._load_tokenizer()
        assert tokenizer, "the input processor allows no grammar without one"
        description = SimpleNamespace(
            tokens=list(map(tokenizer.token_bytes, range(tokenizer.size))),
            special_token_ids=sorted(tokenizer.special_ids | set(tokenizer.tags.values())),
            eos_token_id=end_ids[0],
            bos_token_id=None,
        )
        return LLTokenizer(TokenizerWrapper(description), eos_token=list(end_ids))
