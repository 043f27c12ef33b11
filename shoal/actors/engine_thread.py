"""Keeps an engine stepping, off the event loop."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from shoal.actors.wire import Orders, Report
from shoal.engine.engine import Engine
from shoal.engine.messages import Update

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 0.4  # between readings of the expert load, each of which waits for the device


class EngineThread(threading.Thread):
    """Takes orders between steps, and sleeps while there is no work. Both callbacks run on it."""

    def __init__(
        self, engine: Engine, on_report: Callable[[Report], None], on_failure: Callable[[], None]
    ) -> None:
        super().__init__(name="engine", daemon=True)
        self.inbox: queue.SimpleQueue[Orders] = queue.SimpleQueue()
        self._engine = engine
        self._on_report = on_report
        self._on_failure = on_failure
        self._load_due = 0.0

    def run(self) -> None:
        try:
            while True:
                self._obey(self._next_orders())
                while self._engine.has_work:
                    self._report(self._engine.step())
                    while not self.inbox.empty():
                        self._obey(self.inbox.get())
        except Exception:
            logger.exception("The engine failed")
            self._on_failure()

    def _next_orders(self) -> Orders:
        """While idle. The last steps' expert load is reported when its time comes."""
        try:
            return self.inbox.get(timeout=_LOAD_SECONDS)
        except queue.Empty:
            self._report([])
            return self.inbox.get()

    def _report(self, updates: list[Update]) -> None:
        load = None
        if time.monotonic() >= self._load_due:
            load, self._load_due = self._engine.expert_load(), time.monotonic() + _LOAD_SECONDS
        self._on_report(Report(updates, self._engine.stats(), load))

    def _obey(self, orders: Orders) -> None:
        for request in orders.start:
            self._engine.add(request)
        for request_id in orders.abort:
            self._engine.abort(request_id)
        self._report([])
