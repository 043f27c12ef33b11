"""How an actor that is still starting tells its starter how far it is, or why it failed.

Such an actor answers no calls, so its status goes through Ray's key-value store.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from shoal.errors import ShoalError
from shoal.ray_compat import InternalKV

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1

Topic = Literal["loaded", "warning", "error"]  # the share of the weights that is loaded; messages


def application_kv(application: str) -> InternalKV:
    """For all of an application's keys, so that clearing its status clears its registry too."""
    return InternalKV(f"shoal/{application}")


class StartupStatus:
    """Carries an application's loading progress, or its error, to whoever started it."""

    def __init__(self, application: str) -> None:
        self._kv = application_kv(application)

    def publish(self, topic: Topic, value: object) -> None:
        self._kv.put(topic, str(value))

    def read(self, topic: Topic) -> str:
        return self._kv.get(topic).decode()

    def clear(self) -> None:
        self._kv.delete("", is_prefix=True)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)
        self.publish("warning", message)

    def fail_and_exit(self, cause: ShoalError) -> None:
        """End this process in a moment. It may be stuck in a collective, which never raises."""
        logger.error("Ending this actor, since %s", cause)
        self.publish("error", cause)
        threading.Timer(_GRACE_SECONDS, os._exit, [1]).start()

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except ShoalError as error:
            self.publish("error", error)
            raise
