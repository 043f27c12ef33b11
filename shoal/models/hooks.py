"""Looking at, or changing, a model's activations as it runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

from torch import Tensor

from shoal.errors import ShoalError

logger = logging.getLogger(__name__)

Hook = Callable[[str, Tensor], object]  # is given the point's name, and a row for each token


@dataclass(eq=False)
class Handle:
    """Removes its hook, when asked or on leaving a `with` block."""

    hook: Hook
    _lists: list[list["Handle"]] = field(default_factory=list)

    def remove(self) -> None:
        while self._lists:
            self._lists.pop().remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(frozen=True)
class Point:
    """A place in the model. It is false while no hook listens, so a layer can skip work for it."""

    name: str
    handles: list[Handle] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.handles)

    def __call__(self, tensor: Tensor) -> Tensor:
        for handle in tuple(self.handles):
            handle.hook(self.name, tensor)
        return tensor


class Hooks:
    """While any hook is registered, steps run kernel by kernel. Otherwise they cost nothing."""

    def __init__(self) -> None:
        self._points: dict[str, Point] = {}
        self._handles: list[Handle] = []

    def __bool__(self) -> bool:
        return bool(self._handles)

    @property
    def names(self) -> list[str]:
        return list(self._points)

    def point(self, name: str) -> Point:
        return self._points.setdefault(name, Point(name))

    def register(self, pattern: str, hook: Hook) -> Handle:
        """Call `hook(name, tensor)` at each point that matches. `*` stands for any text."""
        points = [point for name, point in self._points.items() if fnmatchcase(name, pattern)]
        if not points:
            raise ShoalError(f"no hook point matches {pattern!r}; `hooks.names` lists them")
        lists = [self._handles, *(point.handles for point in points)]
        handle = Handle(hook, lists)
        for handles in lists:
            handles.append(handle)
        return handle


def log_statistics(name: str, tensor: Tensor) -> None:
    """A hook. It logs at the level of a warning, so that it shows without any set-up."""
    is_nan = tensor.isnan()
    values = tensor.float() if is_nan.all() else tensor[~is_nan].float()
    figures = (values.min(), values.max(), values.mean(), is_nan.sum())
    logger.warning(
        "%s %s: min %.4g, max %.4g, mean %.4g, NaNs %d", name, list(tensor.shape), *figures
    )
