"""Reads an image's file as a viewer would show it: upright, in RGB, and on white."""

import base64
import hashlib
import io
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from shoal.errors import first_line
from shoal.frontend.images.limits import (
    MAX_ASPECT_RATIO,
    MAX_FILE_BYTES,
    MAX_PIXELS,
    ImageError,
    check_file_size,
)

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # JPEG's reader also takes a phone's MPO
_FORMAT_NAMES = "JPEG, PNG, WebP, GIF or BMP"
_TOO_MANY_PIXELS = f"has over {MAX_PIXELS:,} pixels"
_MOST_HEADER = 256  # characters before a data: URL's comma
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# By EXIF's orientation. From 5 on, the sides change places.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_data_url(url: str) -> bytes:
    """Its media type is ignored, since clients often name the wrong one."""
    header, comma, _ = url[:_MOST_HEADER].partition(",")
    if not comma or not header.lower().rstrip().endswith("base64"):
        raise ImageError("isn't a data: URL of the form data:image/png;base64,...")
    if len(url) > 2 * MAX_FILE_BYTES:
        check_file_size(len(url))
    try:
        # It may be wrapped in lines, percent-encoded, in the URL-safe alphabet, or unpadded.
        text = unquote_to_bytes(url[len(header) + 1 :]).translate(_URL_SAFE, b" \t\r\n")
        check_file_size(len(text := text.rstrip(b"=")) * 3 // 4)
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ImageError:
        raise
    except ValueError:
        raise ImageError("isn't valid base64") from None


class ImageFile:
    """An image whose header has been read and checked. Its pixels are decoded only by `rgb`."""

    def __init__(self, source: object) -> None:
        """From a file's bytes, or from a caller's Pillow image, which is left as it is."""
        if not isinstance(source, bytes | Image.Image):
            raise ImageError("lacks a Pillow image")
        self._source, image = source, _opened(source)
        self.file_bytes = len(source) if isinstance(source, bytes) else 0
        self.digest = hashlib.sha256(source).digest() if isinstance(source, bytes) else None
        self._orientation = _orientation(image)
        self.width, self.height = image.size[:: -1 if self._orientation >= 5 else 1]
        size = f"it is {self.width} by {self.height}"
        if self.width * self.height > MAX_PIXELS:
            raise ImageError(f"{_TOO_MANY_PIXELS}: {size}")
        if not min(image.size) or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ImageError(f"has one side over {MAX_ASPECT_RATIO} times the other: {size}")

    def rgb(self) -> Image.Image:
        """Of the first frame."""
        try:
            image = _as_rgb(_opened(self._source))
        except Exception as error:  # each decoder has its own kinds
            raise ImageError(f"is damaged or cut short: {first_line(error)[:100]}") from None
        transpose = _TRANSPOSES.get(self._orientation)
        return image if transpose is None else image.transpose(transpose)


def _opened(source: bytes | Image.Image) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    try:
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise ImageError(f"isn't a {_FORMAT_NAMES} file" if source else "is empty") from None
    except Exception as error:
        raise ImageError(f"is damaged or cut short: {first_line(error)[:100]}") from None


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a picture whose EXIF is damaged
        # Not the image's own method: a PNG's would decode it, to look past the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSES:
            return int(orientation)
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I;16"):  # Pillow would clip it, and leave it nearly all white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[levels == clear] = 255
        image = Image.fromarray(grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a damaged profile counts as none
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
