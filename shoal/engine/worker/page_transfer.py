"""Copies one rank's part of KV pages to and from a storage or a peer, on threads of its own."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shoal.engine.tcp_connections import Address
from shoal.engine.worker.page_stream import Arrival, PageReceiver, PageSender
from shoal.errors import first_line
from shoal.kernels import KVPages
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import to_device, upload
from shoal.kvstore.cold_tier import Reason
from shoal.kvstore.state_cache import is_state_key

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 << 20  # the most that is copied at once
_MOST_UNSENT_BYTES = 256 << 20  # past this, pages are simply lost
# Of device memory: the unsent pages, the last piece in parts and joined, and a piece that lands.
TRANSIT_BYTES = _MOST_UNSENT_BYTES + 3 * PIECE_BYTES
SPARE_BYTES = _MOST_UNSENT_BYTES // 4  # that a rank which is not behind surely has room for
# Each bundle costs two Ray calls, so evicted pages are collected for this long, or to this size.
_BUNDLE_SECONDS, _BUNDLE_BYTES = 0.5, 8 << 20


class PageStorage(Protocol):
    """Where pages wait outside any cache, as arrays with a row for each. Calls may block."""

    def put(self, rank: int, hashes: list[bytes], rows: np.ndarray, reason: Reason) -> None: ...

    def get(self, rank: int, hashes: list[bytes]) -> list[np.ndarray]:
        """Copies of as many of them as it has in a row, in pieces."""


class _Copy(NamedTuple):
    """Some pages' contents, with a row for each."""

    rows: Tensor  # on the device
    is_read: Any  # an event


class _Piece(NamedTuple):
    """Pages that wait to be sent to the storage."""

    hashes: list[bytes]
    copy: _Copy
    reason: Reason


class PageTransfer:
    """Sends and fetches a worker's pages. Its methods are called between steps, and none waits."""

    def __init__(
        self, cache: list[KVPages], platform: Platform, storage: PageStorage, rank: int
    ) -> None:
        self._platform, self._storage, self._rank = platform, storage, rank
        parts = [part for layer in cache for part in layer.parts]
        self._dtypes = [part.dtype for part in parts]
        self._widths = [part.shape[1] * part.itemsize for part in parts]  # in bytes
        self._page_bytes = sum(self._widths)
        # Torch scatters an element at a time, so wide ones are several times quicker.
        self._word = torch.uint8 if any(width % 4 for width in self._widths) else torch.int32
        self._parts = [part.view(torch.uint8).view(self._word) for part in parts]
        self._outbox = queue.SimpleQueue[_Piece]()
        self._queued_bytes = self._sent_bytes = 0  # each has one thread that writes it
        self._fetchers = ThreadPoolExecutor(2, "page fetch")
        self._arrivals: dict[int, Arrival] = {}
        self._senders: dict[int, PageSender] = {}
        self._stream = platform.module.Stream()  # beside the steps, not between them
        threading.Thread(target=self._send_forever, name="page send", daemon=True).start()

    def use(self, storage: PageStorage) -> None:
        self._storage = storage

    def is_behind(self) -> bool:
        return self._unsent_bytes() > _MOST_UNSENT_BYTES // 2

    def send(self, hashes: list[bytes], pages: list[int], reason: Reason) -> None:
        """Copy these pages now, so that the next step may overwrite them."""
        most = max(1, PIECE_BYTES // self._page_bytes)
        for first in range(0, len(pages), most):
            if not (copy := self._copy(pages[first : first + most])):
                return
            self._queued_bytes += copy.rows.nbytes
            self._outbox.put(_Piece(hashes[first : first + most], copy, reason))

    def fetch(self, ticket: int, hashes: list[bytes]) -> None:
        """They arrive as one piece."""
        self._arrivals[ticket] = arrival = Arrival()
        self._fetchers.submit(self._receive, hashes, arrival)

    def listen(self, ticket: int, find_host: Callable[[], str]) -> Address:
        """For a peer's `connect`."""
        self._arrivals[ticket] = receiver = PageReceiver(find_host(), self._page_bytes, self._sound)
        return receiver.address

    def connect(self, ticket: int, addresses: Sequence[Address], timeout: float) -> None:
        """To the same rank of another replica."""
        self._senders = {key: each for key, each in self._senders.items() if not each.is_over}
        self._senders[ticket] = PageSender(addresses[self._rank], timeout)

    def stream(self, ticket: int, hashes: list[bytes], pages: list[int]) -> None:
        """As `send`, but as one piece, and to that rank."""
        if not (sender := self._senders.get(ticket)):
            return
        if copy := self._copy(pages):
            sender.send(partial(self._download, [copy]), copy.rows.nbytes, _token_pages(hashes))
        else:
            sender.close()

    def arrived(self, ticket: int) -> int | None:
        """How many pages of the ticket's next piece came, or None while they are on their way."""
        arrival = self._arrivals[ticket]
        without_piece = 0 if arrival.is_over else None  # first, since a piece precedes the end
        return len(arrival.pieces[0]) if arrival.pieces else without_piece

    def land(self, ticket: int, first: int, pages: list[int]) -> None:
        """Fill these pages with those of that piece, from its `first` on."""
        rows = torch.from_numpy(self._arrivals[ticket].pieces[0][first : first + len(pages)])
        places = upload(self._platform, pages, np.int64)
        words = to_device(self._platform, rows).view(self._word)
        pieces = words.split([part.shape[1] for part in self._parts], dim=1)
        for part, piece in zip(self._parts, pieces, strict=True):
            part.index_copy_(0, places, piece)

    def drop_piece(self, ticket: int) -> None:
        """It may never have come, and its pages be cached all the same, from another prompt."""
        if pieces := self._arrivals[ticket].pieces:
            pieces.popleft()

    def discard(self, ticket: int) -> None:
        """What has arrived is dropped. What has been streamed still goes."""
        if end := self._arrivals.pop(ticket, None) or self._senders.get(ticket):
            end.close()

    def _unsent_bytes(self) -> int:
        streamed = sum(sender.unsent_bytes for sender in self._senders.values())
        return self._queued_bytes - self._sent_bytes + streamed

    def _copy(self, pages: list[int]) -> _Copy | None:
        """None if there is no room for it."""
        if self._unsent_bytes() > _MOST_UNSENT_BYTES:
            return None
        places = upload(self._platform, pages)
        try:
            rows = torch.cat([part.index_select(0, places) for part in self._parts], dim=1)
        except torch.OutOfMemoryError:
            return None
        is_read = self._platform.module.Event()
        is_read.record()
        return _Copy(rows.view(torch.uint8), is_read)

    def _download(self, copies: Sequence[_Copy]) -> np.ndarray:
        copies[-1].is_read.synchronize()
        with self._platform.module.stream(self._stream):
            # Torch pins these, so the driver needn't stage them while steps are launched.
            on_host = [copy.rows.to("cpu", non_blocking=True) for copy in copies]
            have_arrived = self._platform.module.Event()
            have_arrived.record()
        have_arrived.synchronize()
        return _joined([rows.numpy() for rows in on_host])

    def _receive(self, hashes: list[bytes], arrival: Arrival) -> None:
        try:
            if not arrival.is_over:
                rows = _joined(self._storage.get(self._rank, hashes))
                arrival.pieces.append(self._sound(rows, _token_pages(hashes)))
        except Exception as error:  # whatever it was, the pages can be computed instead
            logger.info("Couldn't fetch pages: %s", first_line(error))
        arrival.close()

    def _sound(self, rows: np.ndarray, token_pages: int) -> np.ndarray:
        """Those before the first with a value that isn't finite.

        A page may be sent before the logits that would have condemned it are known.
        """
        parts = np.split(rows[:token_pages], np.cumsum(self._widths[:-1], dtype=int), axis=1)
        is_spoilt = np.zeros(len(parts[0]), bool)
        for part, dtype in zip(parts, self._dtypes, strict=True):
            if dtype.is_floating_point:
                is_spoilt |= ~_are_finite(part, dtype)
        return rows[: is_spoilt.argmax()] if is_spoilt.any() else rows

    def _send_forever(self) -> None:
        while True:
            self._send(self._next_bundle())

    def _next_bundle(self) -> list[_Piece]:
        pieces = [self._outbox.get()]
        due = time.monotonic() + _BUNDLE_SECONDS
        with suppress(queue.Empty):
            while pieces[-1].reason == "eviction" and _size(pieces) < _BUNDLE_BYTES:
                pieces.append(self._outbox.get(timeout=max(0, due - time.monotonic())))
        return pieces

    def _send(self, pieces: Sequence[_Piece]) -> None:
        try:
            rows = self._download([piece.copy for piece in pieces])
            hashes = [each for piece in pieces for each in piece.hashes]
            reason = "backup" if pieces[-1].reason == "backup" else pieces[0].reason
            self._storage.put(self._rank, hashes, rows, reason)
        except Exception as error:  # a lost page costs only its computing
            logger.info("Couldn't send pages: %s", first_line(error))
        self._sent_bytes += _size(pieces)


def _size(pieces: Sequence[_Piece]) -> int:
    return sum(piece.copy.rows.nbytes for piece in pieces)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _token_pages(hashes: Sequence[bytes]) -> int:
    """A state's pages come last, and hold no halves or scales to check."""
    return sum(not is_state_key(key) for key in hashes)


def _are_finite(rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """For each row of bytes. Comparing bits takes a tenth of the time that `isfinite` does."""
    signed, unsigned = f"i{dtype.itemsize}", f"u{dtype.itemsize}"
    limits = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min]).to(dtype)
    most, least = limits.view(torch.uint8).numpy().view(unsigned)
    is_below = rows.view(signed).max(axis=1) <= most
    return np.asarray(is_below & (rows.view(unsigned).max(axis=1) <= least))
