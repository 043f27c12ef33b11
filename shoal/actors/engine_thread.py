"""Keeps an engine stepping, off the event loop."""

import logging
import queue
import threading
from collections.abc import Callable

from shoal.actors.wire import Orders, Report
from shoal.engine.engine import Engine

logger = logging.getLogger(__name__)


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

    def run(self) -> None:
        try:
            while True:
                self._obey(self.inbox.get())
                while self._engine.has_work:
                    self._on_report(Report(self._engine.step(), self._engine.stats()))
                    while not self.inbox.empty():
                        self._obey(self.inbox.get())
        except Exception:
            logger.exception("The engine failed")
            self._on_failure()

    def _obey(self, orders: Orders) -> None:
        for request in orders.start:
            self._engine.add(request)
        for request_id in orders.abort:
            self._engine.abort(request_id)
        self._on_report(Report([], self._engine.stats()))
