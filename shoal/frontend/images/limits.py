"""Bounds on a request's images. Each is checked before any of them is decoded."""

from shoal.errors import RequestError

MAX_FILE_BYTES = 20 << 20
MAX_PIXELS = 64_000_000  # a phone's largest photos have 50 million
MAX_ASPECT_RATIO = 200
# Of all of a request's images.
MAX_TOTAL_FILE_BYTES = 64 << 20
MAX_TOTAL_PIXELS = 256_000_000
MAX_RESIZED_PIXELS = 64_000_000


class ImageError(ValueError):
    """Why an image can't be used, in words that follow "an image that"."""


class ImageTotalError(RequestError):
    """A conversation whose images are over a limit together, as a shorter one's may not be."""


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"is over {MAX_FILE_BYTES >> 20} MiB")


def check_total_file_size(size: int) -> None:
    if size > MAX_TOTAL_FILE_BYTES:
        problem = f"their images are over {MAX_TOTAL_FILE_BYTES >> 20} MiB in all"
        raise ImageTotalError("messages", problem)
