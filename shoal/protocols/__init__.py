"""The OpenAI and Anthropic wire protocols. None knows of HTTP, replicas or Ray."""

from shoal.protocols.anthropic import AnthropicMessage
from shoal.protocols.base import ApiCall
from shoal.protocols.chat import ChatCompletion
from shoal.protocols.completions import Completion
from shoal.protocols.pooling import Embeddings, Rerank
from shoal.protocols.responses import ModelResponse

__all__ = ["PROTOCOLS", "ApiCall"]

PROTOCOLS: dict[str, type[ApiCall]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": ModelResponse,
    "/v1/messages": AnthropicMessage,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
}
