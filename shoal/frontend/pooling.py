"""From texts to requests for their embeddings or scores, and from the answers to numbers."""

import math
import uuid
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from shoal.engine.messages import Request
from shoal.errors import RequestError
from shoal.frontend.input_processor import InputProcessor, Prompt
from shoal.frontend.output_state import OutputState
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.tokenizer import Piece
from shoal.models.pooling import Task

_NO_SAMPLING = SamplingParams()


class PoolingParams(BaseModel):
    """The settings of a request to embed or to score."""

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1 for the model's limit
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""


class PoolingProcessor:
    """Validates and tokenises one request's inputs. A bad one raises `RequestError`."""

    def __init__(
        self, processor: InputProcessor, task: Task, params: PoolingParams, most_tokens: int | None
    ) -> None:
        """With `most_tokens`, as over HTTP, the tokens and the text of all inputs are bounded."""
        processor.check_task(task)
        assert processor.limits.pooling
        self._processor, self._params, self._pooling = processor, params, processor.limits.pooling
        self._most_tokens, self._tokens = most_tokens, 0
        if (params.dimensions or 0) > self._pooling.width:
            raise RequestError("dimensions", f"this model has only {self._pooling.width}")
        if params.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be at least 1, or else -1")

    def open_embeddings(self, inputs: Sequence[Prompt]) -> list[OutputState]:
        """A text gets the model's prefix and special tokens. Token ids are taken as they are."""
        prefix, field = self._prefix(), "input"
        texts = [prefix + each for each in inputs if isinstance(each, str)]
        encoded, layout = (
            iter(self._tokenise(field, texts)),
            self._layout(field, min(len(texts), 1)),
        )
        answers = []
        for index, each in enumerate(inputs):
            is_text = isinstance(each, str)
            tokens = next(encoded) if is_text else self._processor.read_ids(field, each)
            pieces = layout if is_text else [Piece(0, 0, 0)]
            answers.append(self._open(field, index, [tokens], pieces))
        return answers

    def open_scores(self, query: str, documents: Sequence[str]) -> list[OutputState]:
        prefixed = self._prefix() + query if isinstance(query, str) else query
        [asked], layout = self._tokenise("query", [prefixed]), self._layout("query", 2)
        encoded = enumerate(self._tokenise("documents", documents))
        return [self._open("documents", index, [asked, each], layout) for index, each in encoded]

    def embeddings(self, answers: Sequence[OutputState]) -> np.ndarray:
        """[answers, dimensions] in fp32. A shortened one is normalised after it is cut."""
        vectors = self._rows(answers)[:, : self._params.dimensions or self._pooling.dimensions]
        if self._pooling.normalises:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors.astype(np.float32)

    def scores(self, answers: Sequence[OutputState]) -> list[float]:
        logits = self._rows(answers)[:, 0].tolist()
        return [(1 + math.tanh(x / 2)) / 2 for x in logits] if self._pooling.normalises else logits

    def _rows(self, answers: Sequence[OutputState]) -> np.ndarray:
        values = np.frombuffer(b"".join(answer.pooled for answer in answers), np.float32)
        return values.reshape(-1, self._pooling.width).astype(np.float64)

    def _prefix(self) -> str:
        name, prompts = self._params.prompt_name, self._pooling.prompts
        if name is not None and name not in prompts:
            raise RequestError("prompt_name", f"this model's are: {', '.join(prompts) or 'none'}")
        return self._pooling.default_prompt if name is None else prompts[name]

    def _layout(self, field: str, texts: int) -> list[Piece]:
        return self._processor.tokenizer_for(field).layout(texts) if texts else []

    def _tokenise(self, field: str, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        if not all(isinstance(text, str) for text in texts):
            raise RequestError(field, "must be text")
        for together in [texts] if self._most_tokens else zip(texts):
            self._processor.check_text(field, together)
        texts = [text.lower() for text in texts] if self._pooling.lowercases else list(texts)
        return self._processor.tokenizer_for(field).encode_all(texts)

    def _open(
        self, field: str, index: int, texts: list[list[int]], layout: list[Piece]
    ) -> OutputState:
        limit, specials = self._processor.limits.max_model_len, len(layout) - len(texts)
        if most := self._params.truncate_prompt_tokens:
            if (room := (limit if most == -1 else min(most, limit)) - specials) < len(texts):
                raise RequestError("truncate_prompt_tokens", "leaves no room for the text")
            texts = _truncated(texts, room)
        length = specials + sum(map(len, texts))
        if not length:
            raise RequestError(field, f"item {index} is empty")
        if length > limit:
            detail = f"item {index} has {length}; truncate_prompt_tokens: -1 would cut it"
            raise self._processor.too_long(field, detail, length)
        self._tokens += length
        if self._most_tokens and self._tokens > self._most_tokens:
            raise RequestError(field, f"all items together are over {self._most_tokens:,} tokens")
        tokens, types = list[int](), b""
        for piece in layout:
            own = [piece.token] if piece.text is None else texts[piece.text]
            tokens += own
            if count := self._pooling.token_types:
                types += bytes([min(piece.token_type, count - 1)]) * len(own)
        self._processor.check_ids(field, [max(tokens)])
        name, salt = uuid.uuid4().hex, self._params.cache_salt
        request = Request(name, tokens, 0, origin=name, salt=salt, pools=True, token_types=types)
        return OutputState(request, _NO_SAMPLING, None)


def _truncated(texts: list[list[int]], room: int) -> list[list[int]]:
    """Of two texts, the longer loses its end first, as in transformers."""
    kept = [0] * len(texts)
    for done, index in enumerate(sorted(range(len(texts)), key=lambda index: len(texts[index]))):
        kept[index] = min(len(texts[index]), (room - sum(kept)) // (len(texts) - done))
    return [text[:count] for text, count in zip(texts, kept, strict=True)]
