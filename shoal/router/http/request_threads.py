"""The threads that turn requests into prompts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shoal.frontend.chat.chat import Chat
from shoal.frontend.chat.vision import ImagesDeferred
from shoal.frontend.images.media_domains import MediaDomains
from shoal.protocols.errors import HttpError

T = TypeVar("T")

_DECODING_THREADS, _FETCHING_THREADS = 4, 16
_MOST_WAITING = 256  # requests for each kind of thread, each of which holds its body


class RequestThreads:
    """Keeps requests with images off the threads that text needs, and those with URLs off both."""

    def __init__(self, domains: MediaDomains) -> None:
        self._domains = domains
        self._decoding = _Pool(_DECODING_THREADS, "decode")
        self._fetching = _Pool(_FETCHING_THREADS, "fetch")

    async def run(self, read: Callable[[Chat], T], chat: Chat) -> T:
        """`read` is run again from its start, if it comes upon an image."""
        try:
            return await asyncio.to_thread(read, chat.deferring_images())
        except ImagesDeferred as deferred:
            pool = self._fetching if deferred.needs_fetching else self._decoding
        return await pool.run(lambda: read(chat.fetching_from(self._domains)))


class _Pool:
    """Threads with a bounded queue."""

    def __init__(self, threads: int, verb: str) -> None:
        self._threads, self._verb = ThreadPoolExecutor(threads, verb), verb
        self._room = threads + _MOST_WAITING

    async def run(self, work: Callable[[], T]) -> T:
        if not self._room:
            problem = f"too many requests have images to {self._verb}; try again shortly"
            raise HttpError(429, problem, "queue_full")
        self._room -= 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._room += 1
