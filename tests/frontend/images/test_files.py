"""Images as cameras, editors and clients write them."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from shoal import RequestError
from shoal.frontend.images.files import ImageFile, read_data_url
from shoal.frontend.images.limits import ImageError
from tests.frontend.images.helpers import request_of
from tests.pictures import data_url, file_of, image_part, noise, user

RED, WHITE = (200, 30, 30), (255, 255, 255)


def read(file):
    return np.asarray(ImageFile(file).rgb()).astype(int)


@pytest.mark.parametrize("form", ["JPEG", "MPO", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright(form, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    frames = {"save_all": True, "append_images": [noise(8, 8)]} if form == "MPO" else {}
    file = file_of(noise(24, 16), form, exif=exif.tobytes(), **frames)
    photo = Image.open(io.BytesIO(file))
    assert photo.format == form
    upright, ours = ImageOps.exif_transpose(photo), ImageFile(file)
    assert (ours.width, ours.height) == upright.size
    np.testing.assert_array_equal(read(file), upright)


def test_damaged_exif_is_ignored():
    picture = noise(24, 16)
    np.testing.assert_array_equal(read(file_of(picture, exif=b"Exif\0\0nonsense")), picture)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def palette():
    (image := halves("P", 0, 1)).putpalette([*RED, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "form", "options", "left", "right"),
    [
        (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "PNG", {}, RED, WHITE),
        (halves("RGBA", (*RED, 255), (0, 0, 0, 128)), "WEBP", {"lossless": True}, RED, 127),
        (halves("LA", (90, 255), (0, 0)), "PNG", {}, 90, WHITE),
        (halves("RGB", RED, (0, 0, 0)), "PNG", {"transparency": (0, 0, 0)}, RED, WHITE),
        (palette(), "PNG", {"transparency": 1}, RED, WHITE),
        (palette(), "PNG", {"transparency": bytes([255, 128])}, RED, 127),
        (palette(), "GIF", {"transparency": 1}, RED, WHITE),
        (palette(), "GIF", {"save_all": True, "append_images": [noise(32, 16)]}, RED, 0),
        (halves("RGB", RED, WHITE), "WEBP", {"quality": 100}, RED, WHITE),
        (halves("RGB", RED, WHITE), "BMP", {}, RED, WHITE),
        (halves("RGB", RED, WHITE), "JPEG", {"progressive": True}, RED, WHITE),
        (halves("CMYK", (55, 225, 225, 0), (0, 0, 0, 255)), "JPEG", {}, RED, 0),
        (halves("CMYK", (55, 225, 225, 0), 0), "JPEG", {"icc_profile": b"damaged"}, RED, WHITE),
        (halves("I;16", 90 * 257, 65535), "PNG", {}, 90, WHITE),
        (halves("I;16", 90 * 257, 0), "PNG", {"transparency": 0}, 90, WHITE),
        (halves("1", 0, 1), "PNG", {}, 0, WHITE),
    ],
)
def test_colours_are_those_that_a_viewer_shows(image, form, options, left, right):
    pixels = read(file_of(image, form, **options))
    assert np.abs(pixels[8, 2] - left).max() <= 2
    assert np.abs(pixels[8, -2] - right).max() <= 2


def grey_ink_profile():
    """An ICC profile by which no ink has a colour: any gives L* = 50, and all four give black."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 14 + bytes([0, 128, 128])
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_is_read_by_its_profile():
    file = file_of(
        Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=grey_ink_profile()
    )
    assert np.abs(read(file) - 119).max() <= 2


def test_base64_is_read_as_people_write_it():
    file = file_of(noise(9, 9)).ljust(1000, b"\0")
    text = base64.b64encode(file).decode()
    assert {"+", "/", "="} <= set(text)
    for url in (
        f"data:image/jpeg;base64,{text}",
        f"DATA:image/png;charset=utf-8; BASE64, {text}",
        f"data:;base64,{text.rstrip('=')}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode()}",
        "data:image/png;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
    ):
        assert read_data_url(url) == file


def with_size(width, height):
    """A PNG's header may claim any."""
    file = file_of(noise(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


BAD_PARTS = [
    (image_part(b""), "is empty"),
    (image_part(b"<svg/>"), "isn't a JPEG, PNG, WebP, GIF or BMP file"),
    (image_part(file_of(noise(4, 4), "EPS")), "isn't a JPEG"),
    (image_part(file_of(noise(4, 4), "TIFF")), "isn't a JPEG"),
    (image_part(with_size(100_000, 100_000)), "has over 64,000,000 pixels"),
    *(
        (image_part(file_of(noise(64, 64), form)[:-400]), "is damaged or cut short")
        for form in ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    ),
    (image_part("data:image/png;base64,b'AAAA'"), "isn't valid base64"),
    (image_part("data:image/png;base64,é\ud800"), "isn't valid base64"),
    (image_part("data:image/png," + "A" * 9999), "isn't a data: URL of the form"),
    (image_part(data_url(noise(64, 64)).partition(",")[2]), "has neither an http"),
    ({"type": "image_url", "image_url": {}}, "lacks its URL"),
    ({"type": "image", "source": 1}, "lacks a base64 or url source"),
    ({"type": "image_pil", "image_pil": {}}, "lacks a Pillow image"),
    ({"type": "input_image", "file_id": "file-1"}, "is a file_id"),
    ({"type": "image", "source": {"type": "file", "file_id": "file-1"}}, "is a file_id"),
]


@pytest.mark.parametrize(("part", "cause"), BAD_PARTS)
def test_a_bad_image_is_refused_with_its_message_and_cause(part, cause, chat_of):
    with pytest.raises(RequestError, match=f"messages: message 1 has an image that {cause}") as bad:
        request_of(chat_of(), user("Hello"), user(part))
    assert len(str(bad.value)) < 250


def test_files_are_limited_in_bytes(chat_of):
    with pytest.raises(ImageError, match="is over 20 MiB"):
        read_data_url(data_url(bytes((20 << 20) + 1)))
    padded = image_part(file_of(noise(4, 4)).ljust(17 << 20, b"\0"))
    with pytest.raises(RequestError, match="over 64 MiB in all"):
        request_of(chat_of(), user(*[padded] * 4))
