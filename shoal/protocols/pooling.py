"""OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it. Neither streams."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from shoal.errors import RequestError
from shoal.frontend.chat.chat import Chat
from shoal.frontend.output_state import Delta, OutputState
from shoal.frontend.pooling import PoolingParams, PoolingProcessor
from shoal.frontend.sampling_params import validate
from shoal.protocols.base import ApiCall
from shoal.protocols.fields import Json, as_prompts, refuse
from shoal.protocols.limits import MAX_PROMPT_TOKENS

MAX_INPUTS = 2048


class EmbeddingBody(PoolingParams):
    """The keys of a request for embeddings."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"


class RerankBody(PoolingParams):
    """The keys of a request to rerank. A document is text, or an object that has `text`."""

    query: str
    documents: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: NonNegativeInt = 0  # for all
    return_documents: bool = True


class PoolingCall(ApiCall):
    """A call whose answers are vectors, and have no tokens."""

    def events(self, deltas: dict[int, Delta]) -> list[Json]:
        return []

    def last_events(self) -> list[Json]:
        return []

    def _header(self) -> Json:
        tokens = self.usage().prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.id, **self.model_keys(), "usage": usage}


class Embeddings(PoolingCall):
    """One call to `/v1/embeddings`."""

    id_prefix = "embd-"
    task = "embed"

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        refuse(fields, {"messages": (), "stream": (False,)})
        refuse(fields, {"add_special_tokens": (True,), "normalize": ()})
        body = validate(EmbeddingBody, fields)
        self._is_packed = body.encoding_format == "base64"
        self._processor = PoolingProcessor(chat.processor, self.task, body, MAX_PROMPT_TOKENS)
        if len(inputs := as_prompts("input", body.input)) > MAX_INPUTS:
            raise RequestError("input", f"there are over {MAX_INPUTS:,} items")
        return self._processor.open_embeddings(inputs)

    def whole(self) -> Json:
        vectors = self._processor.embeddings(self.answers).astype("<f4")
        written = [base64.b64encode(v).decode() if self._is_packed else v.tolist() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(written)]
        return self._header() | {"object": "list", "data": data}


class Rerank(PoolingCall):
    """One call to `/v1/rerank`."""

    id_prefix = "rerank-"
    task = "score"

    def _read(self, fields: Json, chat: Chat) -> list[OutputState]:
        refuse(fields, {"max_tokens_per_doc": (), "dimensions": (), "stream": (False,)})
        self._body = body = validate(RerankBody, fields)
        self._texts: list[Any] = [
            d.get("text") if isinstance(d, dict) else d for d in body.documents
        ]
        self._processor = PoolingProcessor(chat.processor, self.task, body, MAX_PROMPT_TOKENS)
        return self._processor.open_scores(body.query, self._texts)

    def whole(self) -> Json:
        scores, results = self._processor.scores(self.answers), []
        ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
        for index in ranked[: self._body.top_n or None]:
            result: Json = {"index": index, "relevance_score": scores[index]}
            document = {"document": {"text": self._texts[index]}}
            results.append(result | document if self._body.return_documents else result)
        return self._header() | {"results": results}
