"""Each family's way to resize an image, and to spell it in a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image

from shoal.errors import ShoalError, first_line
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.files import read_json
from shoal.models.vision.processor_settings import processor_keys, read_overrides

Pixels = NDArray[np.uint8]  # [3, height, width]


@dataclass(frozen=True)
class Layout:
    """What an image of some size becomes. All of its tiles are of one size."""

    text: str  # for the prompt, with the image token once for each tile
    tiles: int
    tokens: int  # of each tile
    pixels: int  # likewise


class ImageProcessor(ABC):
    """Wraps one of transformers' image processors, which is asked only to resize."""

    class_name: ClassVar[str]

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        tokenizer: Tokenizer,
        overrides: Mapping[str, Any],
    ) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.token = self._spelling("image_token_id")
        self.token_id: int = config["image_token_id"]
        settings = processor_keys(folder, overrides).raw
        try:
            self._inner = getattr(transformers, self.class_name).from_dict(settings)
        except (TypeError, ValueError) as error:
            problem = f"can't load the image processor in {folder}: {first_line(error)}"
            raise ShoalError(problem) from None

    @abstractmethod
    def layout(self, height: int, width: int) -> Layout: ...

    @abstractmethod
    def tiles(self, image: Image.Image) -> list[Pixels]: ...

    def _spelling(self, key: str) -> str:
        token = self._config.get(key)
        for text, each in self._tokenizer.tags.items():
            if each == token:
                return text
        raise ShoalError(f"{key} in config.json is {token}, which is not a special token")


class Idefics3Processor(ImageProcessor):
    """Cuts an image into square tiles, row by row, and adds a small copy of the whole."""

    class_name = "Idefics3ImageProcessorPil"

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._grid(height, width)
        edge, text = "<fake_token_around_image>", ""
        for row in range(1, rows + 1):
            names = (f"<row_{row}_col_{column + 1}>" for column in range(columns))
            text += "".join(edge + name + self.token for name in names) + "\n"
        text += ("\n" if rows else "") + f"{edge}<global-img>{self.token}{edge}"
        side = self._inner.max_image_size["longest_edge"]
        patches = side // self._config["vision_config"]["patch_size"]
        tokens = (patches // self._config.get("scale_factor", 2)) ** 2
        return Layout(text, rows * columns + 1, tokens, side * side)

    def tiles(self, image: Image.Image) -> list[Pixels]:
        off = dict.fromkeys(("do_rescale", "do_normalize", "do_pad"), False)
        return list(self._inner(image, **off)["pixel_values"][0])

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns, or zeros if it isn't cut."""
        from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3

        inner, side = self._inner, self._inner.max_image_size["longest_edge"]
        if inner.do_resize:
            shape = np.empty((0, height, width))
            height, width = idefics3.get_resize_output_image_size(shape, inner.size.longest_edge)
        count, ratio = math.ceil(max(height, width) / side), width / height
        if count == 1 or not inner.do_image_splitting:
            return 0, 0
        # The long side is stretched to whole tiles first, and the short one follows it.
        if width >= height:
            return math.ceil(int(count * side / ratio) / side), count
        return count, math.ceil(int(count * side * ratio) / side)


class SmolVlmProcessor(Idefics3Processor):
    """The same, with the defaults of transformers' class for SmolVLM2."""

    class_name = "SmolVLMImageProcessorPil"


class QwenProcessor(ImageProcessor):
    """Keeps an image at about its own size. The template writes the tokens around it."""

    class_name = "Qwen2VLImageProcessorPil"

    def layout(self, height: int, width: int) -> Layout:
        patches = self._inner.get_number_of_image_patches(height, width)
        pixels = patches * self._inner.patch_size**2
        return Layout(self.token, 1, patches // self._inner.merge_size**2, pixels)

    def tiles(self, image: Image.Image) -> list[Pixels]:
        inner = self._inner
        factor = inner.patch_size * inner.merge_size
        return [inner.resize(_channels_first(image), inner.size, inner.resample, factor)]


class Gemma4Processor(ImageProcessor):
    """Scales an image to as many tokens as fit in a fixed number."""

    class_name = "Gemma4ImageProcessorPil"

    def layout(self, height: int, width: int) -> Layout:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        pixels = math.prod(gemma4.get_aspect_ratio_preserving_size(height, width, *self._sizes()))
        side = self._inner.patch_size * self._inner.pooling_kernel_size
        text = self._spelling("boi_token_id") + self.token + self._spelling("eoi_token_id")
        return Layout(text, 1, pixels // side**2, pixels)

    def tiles(self, image: Image.Image) -> list[Pixels]:
        resize = self._inner.aspect_ratio_preserving_resize
        return [resize(_channels_first(image), *self._sizes(), self._inner.resample)]

    def _sizes(self) -> tuple[int, int, int]:
        """A patch's side, the most patches, and the side of the square that a token pools."""
        pooled = self._inner.pooling_kernel_size
        return self._inner.patch_size, self._inner.max_soft_tokens * pooled**2, pooled


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3Processor,
    "smolvlm": SmolVlmProcessor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "gemma4": Gemma4Processor,
}


def load_processor(
    folder: Path, tokenizer: Tokenizer, mm_processor_kwargs: Mapping[str, Any]
) -> ImageProcessor:
    config = read_json(folder / "config.json")
    if (kind := config.get("model_type")) not in _PROCESSORS:
        raise ShoalError(f"there is no image processor for models of type {kind!r}")
    return _PROCESSORS[kind](folder, config, tokenizer, read_overrides(kind, mm_processor_kwargs))


def _channels_first(image: Image.Image) -> Pixels:
    return np.asarray(image).transpose(2, 0, 1)
