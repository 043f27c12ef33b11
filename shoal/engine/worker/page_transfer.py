"""Copies one rank's part of KV pages between its cache and a storage, on threads of its own."""

import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shoal.errors import first_line
from shoal.kernels import KVPages
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import to_device, upload
from shoal.kvstore.state_cache import is_state_key

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 << 20  # the most that is copied at once
_MOST_UNSENT_BYTES = 256 << 20  # past this, evicted pages are simply lost
# Of device memory: the unsent pages, the last piece in parts and joined, and a piece that lands.
TRANSIT_BYTES = _MOST_UNSENT_BYTES + 3 * PIECE_BYTES
# Each bundle costs two Ray calls, so evicted pages are collected for this long, or to this size.
_BUNDLE_SECONDS, _BUNDLE_BYTES = 0.5, 8 << 20


class PageStorage(Protocol):
    """Where pages wait outside any cache, as arrays with a row for each. Calls may block."""

    def put(self, rank: int, hashes: list[bytes], rows: np.ndarray) -> None: ...

    def get(self, rank: int, hashes: list[bytes]) -> list[np.ndarray]:
        """Copies of as many of them as it has in a row, in pieces."""


class _Piece(NamedTuple):
    """Copies of some pages, waiting to be sent."""

    hashes: list[bytes]
    rows: Tensor  # on the device
    is_read: Any  # an event
    is_urgent: bool


class PageTransfer:
    """Sends and fetches a worker's pages. Its methods are called between steps, and none waits."""

    def __init__(
        self, cache: list[KVPages], platform: Platform, storage: PageStorage, rank: int
    ) -> None:
        self._platform, self._storage, self._rank = platform, storage, rank
        parts = [part for layer in cache for part in layer.parts]
        self._parts = [part.view(torch.uint8) for part in parts]
        self._dtypes = [part.dtype for part in parts]
        self._widths = [part.shape[1] for part in self._parts]
        self._page_bytes = sum(self._widths)
        self._outbox = queue.SimpleQueue[_Piece]()
        self._queued_bytes = self._sent_bytes = 0  # each has one thread that writes it
        self._fetchers = ThreadPoolExecutor(2, "page fetch")
        self._arrivals: dict[int, Future[Tensor]] = {}
        threading.Thread(target=self._send_forever, name="page send", daemon=True).start()

    def is_behind(self) -> bool:
        return self._queued_bytes - self._sent_bytes > _MOST_UNSENT_BYTES // 2

    def send(self, hashes: list[bytes], pages: list[int], *, is_urgent: bool) -> None:
        """Copy these pages now, so that the next step may overwrite them."""
        most = max(1, PIECE_BYTES // self._page_bytes)
        for first in range(0, len(pages), most):
            if self._queued_bytes - self._sent_bytes > _MOST_UNSENT_BYTES:
                return
            places = upload(self._platform, pages[first : first + most])
            try:
                rows = torch.cat([part.index_select(0, places) for part in self._parts], dim=1)
            except torch.OutOfMemoryError:
                return
            is_read = self._platform.module.Event()
            is_read.record()
            self._queued_bytes += rows.nbytes
            self._outbox.put(_Piece(hashes[first : first + most], rows, is_read, is_urgent))

    def fetch(self, ticket: int, hashes: list[bytes]) -> None:
        self._arrivals[ticket] = self._fetchers.submit(self._receive, hashes)

    def arrived(self, ticket: int) -> int | None:
        """How many of the ticket's pages came, or None while they are on their way."""
        arrival = self._arrivals[ticket]
        return len(arrival.result()) if arrival.done() else None

    def land(self, ticket: int, first: int, pages: list[int]) -> None:
        """Fill these pages with the ticket's, from its `first` on."""
        rows = self._arrivals[ticket].result()[first : first + len(pages)]
        places = upload(self._platform, pages, np.int64)
        pieces = to_device(self._platform, rows).split(self._widths, dim=1)
        for part, piece in zip(self._parts, pieces, strict=True):
            part.index_copy_(0, places, piece)

    def discard(self, ticket: int) -> None:
        if arrival := self._arrivals.pop(ticket, None):
            arrival.cancel()

    def _receive(self, hashes: list[bytes]) -> Tensor:
        try:
            rows = torch.from_numpy(np.concatenate(self._storage.get(self._rank, hashes)))
        except Exception as error:  # whatever it was, the pages can be computed instead
            logger.info("Couldn't fetch pages: %s", first_line(error))
            return torch.empty(0)
        # A page may be sent before the logits that would have condemned it are known.
        # A state's pages come last, and hold no halves or scales to check.
        tokens = rows[: sum(not is_state_key(key) for key in hashes)]
        is_spoilt = torch.zeros(len(tokens), dtype=torch.bool)
        for part, dtype in zip(tokens.split(self._widths, dim=1), self._dtypes, strict=True):
            if dtype.is_floating_point:
                is_spoilt |= ~part.clone(memory_format=torch.contiguous_format).view(
                    dtype
                ).isfinite().all(dim=1)
        return rows[: int(is_spoilt.int().argmax())] if is_spoilt.any() else rows

    def _send_forever(self) -> None:
        stream = self._platform.module.Stream()
        while True:
            self._send(self._next_bundle(), stream)

    def _next_bundle(self) -> list[_Piece]:
        pieces = [self._outbox.get()]
        due = time.monotonic() + _BUNDLE_SECONDS
        with suppress(queue.Empty):
            while not pieces[-1].is_urgent and sum(p.rows.nbytes for p in pieces) < _BUNDLE_BYTES:
                pieces.append(self._outbox.get(timeout=max(0, due - time.monotonic())))
        return pieces

    def _send(self, pieces: Sequence[_Piece], stream: Any) -> None:
        try:
            pieces[-1].is_read.synchronize()
            with self._platform.module.stream(stream):  # beside the steps, not between them
                # Torch pins these, so the driver needn't stage them while steps are launched.
                copies = [piece.rows.to("cpu", non_blocking=True) for piece in pieces]
                have_arrived = self._platform.module.Event()
                have_arrived.record()
            have_arrived.synchronize()
            rows = np.concatenate([copy.numpy() for copy in copies])
            self._storage.put(self._rank, [h for piece in pieces for h in piece.hashes], rows)
        except Exception as error:  # a lost page costs only its computing
            logger.info("Couldn't send pages: %s", first_line(error))
        self._sent_bytes += sum(piece.rows.nbytes for piece in pieces)
