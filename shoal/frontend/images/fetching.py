"""Downloads images, from the allowed hosts only."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from shoal.frontend.images.limits import ImageError, check_file_size, check_total_file_size
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.images.parts import ImagePart

FETCH_SECONDS = 10  # for all of a request's images, which are fetched side by side
MAX_REDIRECTS = 3
_CONNECTIONS = 16
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "shoal"}


def fetch_all(parts: Sequence[ImagePart], domains: MediaDomains) -> list[bytes]:
    """Blocks. No connection is made unless every URL is allowed."""
    for part in parts:
        with part.blamed():
            domains.checked(part.source)
    with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop of its own
        return thread.submit(asyncio.run, _Download(domains).all(parts)).result()


class _Download:
    """One request's downloads, which share its limits on time and bytes."""

    def __init__(self, domains: MediaDomains) -> None:
        self._domains, self._received = domains, 0

    async def all(self, parts: Sequence[ImagePart]) -> list[bytes]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,  # so no proxy, and no password from .netrc
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._one(session, part)) for part in parts]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _one(self, session: aiohttp.ClientSession, part: ImagePart) -> bytes:
        """Errors name only the host, since the rest of a URL may be a secret."""
        with part.blamed():
            url = self._domains.checked(part.source)
            try:
                async with asyncio.timeout(FETCH_SECONDS):
                    return await self._follow(session, url)
            except TimeoutError:
                raise ImageError(f"took over {FETCH_SECONDS} s to fetch from {url.host}") from None
            except (aiohttp.ClientError, OSError) as error:
                cause = type(error).__name__
                raise ImageError(f"couldn't be fetched from {url.host}: {cause}") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return await self._read(response)
                url = self._domains.checked(response.headers["location"], redirected_from=url)
        raise ImageError(f"was redirected over {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        failure = f"couldn't be fetched from {response.url.host}"
        if response.status != 200:
            raise ImageError(f"{failure}: it answered {response.status}")
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise ImageError(f"{failure}: it compressed its answer, though asked not to")
        check_file_size(response.content_length or 0)
        body = bytearray()
        async for piece in response.content.iter_any():
            body += piece
            self._received += len(piece)
            check_file_size(len(body))
            check_total_file_size(self._received)
        return bytes(body)
