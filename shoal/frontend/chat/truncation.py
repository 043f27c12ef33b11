"""Drops a conversation's oldest turns, so that the rest fits the context."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from shoal.frontend.chat.request import ChatRequest


def truncated(request: ChatRequest, fits: Callable[[ChatRequest], bool]) -> ChatRequest:
    """Keeps the system messages at the top, the request being worked on, and each call's results.

    If nothing fits, it returns the shortest. It may drop up to a quarter more turns than it must,
    so that the next few requests are cut at the same place and find their prefix in the cache.
    """
    messages, roles = request.messages, [message["role"] for message in request.messages]
    first = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
    cuts = [i for i in range(first + 1, len(roles)) if roles[i] in ("user", "assistant")]
    if not cuts or fits(request):
        return request

    def beginning_at(cut: int) -> ChatRequest:
        asked = [i for i in range(first, cut + 1) if roles[i] == "user"][-1:]
        question = [messages[i] for i in asked if i < cut]
        return replace(request, messages=[*messages[:first], *question, *messages[cut:]])

    least = bisect_left(cuts, True, key=lambda cut: fits(beginning_at(cut)))
    stride = 1 << max((len(cuts) - least).bit_length() - 3, 0)
    return beginning_at(cuts[min(-(-least // stride) * stride, len(cuts) - 1)])
