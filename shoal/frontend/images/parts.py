"""The image parts of a chat's messages, in every protocol's spelling.

A message's content stays one string while the history is rewritten. In a message that has images,
markers stand for them, and for the joins between its parts.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shoal.errors import RequestError
from shoal.frontend.images.limits import ImageError

IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")

_SECRET = f"\ufffc{uuid.uuid4().hex}"  # so that no text is taken for a marker
_MARKER = re.compile(rf"{_SECRET}(\d*);")
JOIN = f"{_SECRET};"


@dataclass(eq=False)
class ImagePart:
    """An image as a client gave it. It isn't checked until a model wants it."""

    message: int  # the index of the one that has it
    given: Mapping[str, Any] = field(repr=False)
    is_result: bool  # whether a tool made it
    number: int = 1  # among the conversation's images

    @cached_property
    def source(self) -> Any:
        """A URL, or a Pillow image."""
        with self.blamed():
            match self.given:
                case {"type": "image_pil", "image_pil": image} if not isinstance(image, str):
                    return image
                case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
                    return url.strip()
                case {"source": {"type": "base64", "data": str(data)}}:
                    return data if data.startswith("data:") else f"data:;base64,{data}"
                case (
                    {"file_id": str()}
                    | {"image_url": {"file_id": str()}}
                    | {"source": {"file_id": str()}}
                ):
                    raise ImageError("is a file_id, which isn't supported; send a data: URL")
            wanted = {"image": "a base64 or url source", "image_pil": "a Pillow image"}
            raise ImageError(f"lacks {wanted.get(self.given['type'], 'its URL, under image_url')}")

    @property
    def is_remote(self) -> bool:
        return isinstance(source := self.source, str) and source[:5].lower() != "data:"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an `ImageError` into one that names the message."""
        try:
            yield
        except ImageError as error:
            problem = f"message {self.message} has an image that {error}"
            which = f" (it is image {self.number} of the conversation)" * (self.number > 1)
            raise RequestError("messages", problem + which) from None


def marker(index: int) -> str:
    return f"{_SECRET}{index};"


def has_images(content: str) -> bool:
    return _SECRET in content


def split_content(content: str) -> Iterator[str | int]:
    """Its texts, and the indices of its images."""
    for place, piece in enumerate(_MARKER.split(content)):
        if piece:
            yield int(piece) if place % 2 else piece


def with_images_as(note: str, content: str) -> str:
    return _MARKER.sub(lambda found: note if found[1] else "\n", content)
