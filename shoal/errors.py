"""Errors that a user can act on. Each message is one line that names the cause."""


class ShoalError(Exception):
    """The command line prints these without a traceback."""


class RequestError(ShoalError, ValueError):
    """A request that can't be answered as written. Over HTTP, a 400."""

    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem


class ContextLengthError(RequestError):
    """A request that is too long for the model."""

    needed: int | None = None  # tokens, if they were counted
    limit: int | None = None


class GenerationError(ShoalError):
    """A valid request that the engine failed to finish. Over HTTP, a 500."""


class GroupError(ShoalError):
    """One of a model's actors has failed, so all of them have ended."""

    def __init__(self, cause: str, worker: int = 0) -> None:
        super().__init__(cause)
        self.worker = worker  # the index of the one to blame


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
