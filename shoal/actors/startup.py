"""How an actor that is still starting tells its starter how far it is, or why it failed.

Such an actor answers no calls, so the news goes through Ray's key-value store.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ray.experimental import internal_kv

from shoal.errors import ShoalError

Topic = Literal["loaded", "error"]  # the share of the weights that is loaded; an error's message


class StartupBoard:
    def __init__(self, application: str) -> None:
        self._namespace = f"shoal/{application}"

    def post(self, topic: Topic, news: object) -> None:
        internal_kv._internal_kv_put(topic, str(news), namespace=self._namespace)

    def read(self, topic: Topic) -> str:
        return bytes(internal_kv._internal_kv_get(topic, namespace=self._namespace) or b"").decode()

    def clear(self) -> None:
        internal_kv._internal_kv_del("", del_by_prefix=True, namespace=self._namespace)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except ShoalError as error:
            self.post("error", error)
            raise
