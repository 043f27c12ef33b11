"""From a request's image parts to resized pixels, within the limits."""

import hashlib
import struct
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shoal.engine.messages import Image
from shoal.frontend.images.fetching import fetch_all
from shoal.frontend.images.files import ImageFile, read_data_url
from shoal.frontend.images.limits import (
    MAX_RESIZED_PIXELS,
    MAX_TOTAL_PIXELS,
    ImageTotalError,
    check_total_file_size,
)
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.images.parts import ImagePart
from shoal.frontend.images.processors import ImageProcessor, Layout, Pixels

CACHE_BYTES = 256 << 20
_DECODERS = threading.Semaphore(4)  # at once, since one may need most of a gigabyte


@dataclass(frozen=True)
class OpenImage:
    """An image whose size, and so whose tokens, are known. It hasn't been decoded."""

    part: ImagePart
    file: ImageFile
    layout: Layout


class ImageLoader:
    """Opens and resizes one model's images. Threads may share it."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor = processor
        self._cache = _TileCache()
        # A conversation that is being truncated is opened many times.
        self._files = WeakKeyDictionary[ImagePart, ImageFile]()

    def open(self, parts: Sequence[ImagePart], domains: MediaDomains) -> list[OpenImage]:
        unread = [part for part in parts if part not in self._files]
        remote = [part for part in unread if part.is_remote]
        fetched = dict(zip(remote, fetch_all(remote, domains), strict=True)) if remote else {}
        images, size, pixels, resized = [], 0, 0, 0
        for part in parts:
            if not (file := self._files.get(part)):
                source = fetched.get(part, part.source)
                with part.blamed():
                    file = ImageFile(read_data_url(source) if isinstance(source, str) else source)
                self._files[part] = file
            layout = self.processor.layout(file.height, file.width)
            check_total_file_size(size := size + file.file_bytes)
            if (pixels := pixels + file.height * file.width) > MAX_TOTAL_PIXELS:
                problem = f"their images have over {MAX_TOTAL_PIXELS:,} pixels in all"
                raise ImageTotalError("messages", problem)
            if (resized := resized + layout.tiles * layout.pixels) > MAX_RESIZED_PIXELS:
                problem = f"once resized, their images have over {MAX_RESIZED_PIXELS:,} pixels"
                raise ImageTotalError("messages", problem)
            images.append(OpenImage(part, file, layout))
        return images

    def tiles(self, image: OpenImage) -> list[Image]:
        """They have yet to be given their places in a prompt."""
        key = image.file.digest
        if key and (tiles := self._cache.get(key)):
            return tiles
        with _DECODERS, image.part.blamed():
            tiles = list(map(_tile, self.processor.tiles(image.file.rgb())))
        if key:
            self._cache.put(key, tiles)
        return tiles


def _tile(resized: Pixels) -> Image:
    _, height, width = resized.shape
    pixels = resized.transpose(1, 2, 0).tobytes()
    digest = hashlib.sha256(struct.pack("<II", height, width) + pixels).digest()
    return Image(0, 0, digest, height, width, pixels)


class _TileCache:
    """The most recently used images, by their files' digests. Each turn of a chat resends them."""

    def __init__(self) -> None:
        self._tiles = OrderedDict[bytes, list[Image]]()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: bytes) -> list[Image] | None:
        with self._lock:
            if key in self._tiles:
                self._tiles.move_to_end(key)
            return self._tiles.get(key)

    def put(self, key: bytes, tiles: list[Image]) -> None:
        with self._lock:
            if key not in self._tiles:
                self._tiles[key] = tiles
                self._bytes += sum(len(tile.pixels) for tile in tiles)
            while self._bytes > CACHE_BYTES:
                _, dropped = self._tiles.popitem(last=False)
                self._bytes -= sum(len(tile.pixels) for tile in dropped)
