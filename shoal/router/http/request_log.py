"""One line of JSON for each request."""

import json
import logging
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from shoal.errors import ShoalError
from shoal.protocols.fields import Json

logger = logging.getLogger(__name__)

_MOST_WAITING = 50_000  # lines. Past that they are dropped, since a stuck log mustn't stop serving
_LONGEST_URL = 1024  # characters that are logged whole
_SHOWN_DATA = 48  # characters of an image's data, which show its format


class RequestLog:
    """Appends lines to `path`, or else to standard error, which Ray keeps in the actor's logs."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._lines = queue.Queue[Json](_MOST_WAITING)
        try:
            with self._open():
                pass
        except OSError as error:
            raise ShoalError(f"can't write to {path}: {error.strerror}") from None
        threading.Thread(target=self._write_all, name="request log", daemon=True).start()

    def write(self, line: Json) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def flush(self, seconds: float) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, seconds)

    def _open(self) -> BinaryIO:
        """Afresh for each line, so that the file may be rotated."""
        if self._path:
            return Path(self._path).open("ab")
        return open(sys.stderr.fileno(), "wb", closefd=False)

    def _write_all(self) -> None:
        is_failing = False
        while True:
            # As ASCII, so that a client's text can't send a terminal controls.
            line = json.dumps(_without_image_data(self._lines.get())).encode() + b"\n"
            try:
                with self._open() as file:
                    file.write(line)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    logger.error("Can't write to %s: %s", self._path, error.strerror)
                is_failing = True
            self._lines.task_done()


def _without_image_data(value: object, key: str = "") -> object:
    """Images in base64 would make each line megabytes long."""
    if isinstance(value, dict):
        return {name: _without_image_data(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_image_data(each) for each in value]
    if isinstance(value, str) and len(value) > _LONGEST_URL and key in ("url", "image_url", "data"):
        return f"{value[:_SHOWN_DATA]}... ({len(value)} characters)"
    return value
