"""The APIs that clients speak. None knows of HTTP, replicas or Ray."""

from shoal.router.dialects.anthropic import AnthropicMessage
from shoal.router.dialects.chat import ChatCompletion
from shoal.router.dialects.completions import Completion
from shoal.router.dialects.exchange import Exchange
from shoal.router.dialects.responses import ModelResponse

__all__ = ["DIALECTS", "Exchange"]

DIALECTS: dict[str, type[Exchange]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": ModelResponse,
    "/v1/messages": AnthropicMessage,
}
