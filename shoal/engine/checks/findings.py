"""The result of one check, as `shoal doctor` and the GPU check print it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from shoal.errors import ShoalError, first_line

logger = logging.getLogger(__name__)

Verdict = Literal["", "ok", "FAILED", "skipped"]  # empty for a plain fact


@dataclass(frozen=True)
class Finding:
    """One line of a report: a check's name, its verdict and the details."""

    name: str
    verdict: Verdict
    detail: str

    @classmethod
    def of(cls, name: str, check: Callable[[], tuple[Verdict, str]]) -> Self:
        """A check that raises has failed, and doesn't stop the next."""
        try:
            return cls(name, *check())
        except ShoalError as error:
            return cls(name, "FAILED", str(error))
        except Exception as error:
            logger.debug("%s failed", name, exc_info=True)
            # Triton's errors quote the kernel's source, and give the reason last.
            cause = error.__cause__ or error
            reason = getattr(cause, "error_message", None) or first_line(cause)
            return cls(name, "FAILED", f"{type(cause).__name__}: {reason}")

    @property
    def has_failed(self) -> bool:
        return self.verdict == "FAILED"

    def row(self, name_width: int) -> str:
        return f"{self.name:<{name_width}} {self.verdict:<7} {self.detail}"


def verdict(has_passed: bool) -> Verdict:
    return "ok" if has_passed else "FAILED"
