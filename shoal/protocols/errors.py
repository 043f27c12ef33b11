"""The HTTP status of each error."""

from shoal.errors import ContextLengthError, RequestError, ShoalError

RETRIES_EXHAUSTED = "retries_exhausted"


class HttpError(ShoalError):
    """An error that names its own HTTP status, and perhaps a code for the client."""

    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field


def code_of(error: ShoalError) -> str | None:
    if isinstance(error, HttpError):
        return error.code
    return "context_length_exceeded" if isinstance(error, ContextLengthError) else None


def status_of(error: ShoalError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return 400 if isinstance(error, RequestError) else 500
