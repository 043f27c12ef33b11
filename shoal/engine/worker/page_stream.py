"""A TCP connection that carries pages from a prefill replica's rank to a decoding replica's."""

import logging
import queue
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

from shoal.engine.tcp_connections import Address, Listener
from shoal.errors import first_line

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<III")  # a piece's pages, those that hold tokens, and a page's bytes
_SEND_BYTES = 1 << 20  # that must leave within the timeout
_ACCEPT_SECONDS = 0.25


class Arrival:
    """Pages that a thread brings, as arrays with a row for each."""

    def __init__(self) -> None:
        self.pieces = deque[np.ndarray]()
        self.is_over = False  # whether no more will come

    def close(self) -> None:
        self.is_over = True


class PageReceiver(Arrival):
    """Listens for one sender, and reads its pieces on a thread."""

    def __init__(
        self, host: str, page_bytes: int, check: Callable[[np.ndarray, int], np.ndarray]
    ) -> None:
        """`check` gives the sound rows of a piece, of which so many hold tokens."""
        super().__init__()
        self._listener, self._page_bytes, self._check = Listener(host), page_bytes, check
        self._peer: socket.socket | None = None
        self.address = self._listener.address
        threading.Thread(target=self._run, name="page receiver", daemon=True).start()

    def close(self) -> None:
        super().close()
        if self._peer:
            with suppress(OSError):  # its thread may have closed it
                self._peer.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        connection = None
        while not (connection or self.is_over):
            connection = self._listener.accept(_ACCEPT_SECONDS)
        self._listener.close()
        if connection:
            with suppress(OSError, EOFError), _as_socket(connection) as self._peer:
                while not self.is_over:
                    self._read_piece(self._peer)
        self.is_over = True

    def _read_piece(self, peer: socket.socket) -> None:
        pages, token_pages, page_bytes = _HEADER.unpack(_read(peer, _HEADER.size).data)
        if page_bytes != self._page_bytes:
            raise EOFError
        rows = _read(peer, pages * page_bytes).reshape(pages, page_bytes)
        self.pieces.append(self._check(rows, token_pages))


class PageSender:
    """Connects to a `PageReceiver`, and writes pieces to it on a thread."""

    def __init__(self, address: Address, timeout: float) -> None:
        """It gives up on a receiver that reads nothing for `timeout` seconds."""
        self._address, self._timeout = address, timeout
        self._outbox = queue.SimpleQueue[tuple[Callable[[], np.ndarray], int, int] | None]()
        self._queued_bytes = self._sent_bytes = 0  # each has one thread that writes it
        self.is_over = False
        threading.Thread(target=self._run, name="page sender", daemon=True).start()

    @property
    def unsent_bytes(self) -> int:
        return 0 if self.is_over else self._queued_bytes - self._sent_bytes

    def send(self, download: Callable[[], np.ndarray], size: int, token_pages: int) -> None:
        if not self.is_over:
            self._queued_bytes += size
            self._outbox.put((download, size, token_pages))

    def close(self) -> None:
        """After what has been queued."""
        self._outbox.put(None)

    def _run(self) -> None:
        try:
            with _as_socket(self._address.connect()) as peer:
                peer.settimeout(self._timeout)
                while piece := self._outbox.get():
                    self._write(peer, *piece)
                    del piece  # which holds memory on the device
        except Exception as error:  # whatever it was, the receiver computes the pages instead
            logger.info("Couldn't send pages to %s: %s", self._address.host, first_line(error))
        self.is_over, self._outbox = True, queue.SimpleQueue()

    def _write(
        self, peer: socket.socket, download: Callable[[], np.ndarray], size: int, token_pages: int
    ) -> None:
        rows = download()
        peer.sendall(_HEADER.pack(len(rows), token_pages, rows.shape[1]))
        for first in range(0, size, _SEND_BYTES):
            peer.sendall(rows.reshape(-1)[first : first + _SEND_BYTES].data)
        self._sent_bytes += size


def _as_socket(connection: Connection) -> socket.socket:
    """A connection would copy each piece, in small reads that hold the GIL."""
    with connection:
        return socket.socket(fileno=socket.dup(connection.fileno()))


def _read(peer: socket.socket, size: int) -> np.ndarray:
    buffer, filled = np.empty(size, np.uint8), 0
    while filled < size:
        if not (count := peer.recv_into(buffer[filled:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return buffer
