"""On a prefill replica: streams a prompt's pages to its decoding replica as they are computed."""

from collections.abc import Container, Sequence

from shoal.engine.kv_transfer.connector import KVConnector, Prefix
from shoal.engine.messages import Request
from shoal.engine.tcp_connections import Address
from shoal.engine.worker.page_transfer import PageTransfer


class PrefillExport:
    """Sends what another engine needs to go on from a prompt. Its methods are for between steps."""

    def __init__(
        self, connector: KVConnector, request: Request, prefix: Prefix, first: int
    ) -> None:
        """The other engine could already go on after `first` pages. Any thread may make it."""
        self._connector, self._cache = connector, connector.cache
        self._request, self._prefix, self._ticket = request, prefix, next(connector.tickets)
        self._sent = set(self._keys(first))
        self._unsent = self._keys(len(prefix.hashes), self._sent)
        self._is_computed = self.is_over = False

    def connect(self, addresses: Sequence[Address], timeout: float) -> None:
        self._connector.tell(PageTransfer.connect, self._ticket, addresses, timeout)

    def send(self, open_requests: Container[str]) -> list[list[bytes]]:
        """What has been computed since the last call, as the keys of each piece."""
        cache, connector, prompt = self._cache, self._connector, self._request.prompt
        if not self._is_computed and self._request.id not in open_requests:
            # Only now is it known where the last snapshot is, if the model has any.
            end = cache.longest_prefix(self._prefix.table, prompt, len(prompt) - 1)
            self._unsent, self._is_computed = self._keys(end // cache.page_size, self._sent), True
        pieces: list[list[bytes]] = []
        while pages := cache.pool.match(self._unsent[: connector.piece_pages]):
            if not connector.reserve(len(pages)):
                return pieces
            pieces.append(keys := self._unsent[: len(pages)])
            connector.tell(PageTransfer.stream, self._ticket, keys, pages)
            self._sent.update(keys)
            del self._unsent[: len(pages)]
        self.is_over = self._is_computed
        return pieces

    def close(self) -> None:
        self._connector.discard(self._ticket)

    def _keys(self, pages: int, skipped: Container[bytes] = ()) -> list[bytes]:
        keys = self._cache.keys_to_reuse(self._prefix.hashes[:pages]) if pages else []
        return [key for key in keys if key not in skipped]
