"""Puts images' tokens in a prompt, and finds where each image lies among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from shoal.engine.messages import Image
from shoal.errors import RequestError
from shoal.frontend.images.loader import ImageLoader, OpenImage
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.sampling_params import SamplingParams


@dataclass(frozen=True)
class _Placed:
    """An image, and where each of its tiles begins."""

    image: OpenImage
    starts: list[int]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.image.layout.tokens


class ImagePrompt:
    """A rendered chat that has images. None is decoded until the prompt is known to fit."""

    def __init__(
        self, texts: Sequence[str], images: Sequence[OpenImage], loader: ImageLoader
    ) -> None:
        """`texts` are those before, between and after the images."""
        self._texts, self._images, self._loader = texts, images, loader
        spelt = (image.layout.text for image in images)
        # It has one image token for each tile, which is repeated once the text is tokenised.
        self.text = texts[0] + "".join(chain(*zip(spelt, texts[1:], strict=True)))

    def expanded(self, tokens: list[int]) -> list[int]:
        """From the tokens of `text`."""
        return self._place(tokens)[0]

    def encode(
        self, processor: InputProcessor, params: SamplingParams
    ) -> tuple[list[int], tuple[Image, ...]]:
        """If truncation would cut through an image, the rest of that image goes too."""
        most = params.truncate_prompt_tokens
        if most:
            processor.check_text("messages", [self.text])
            adds = bool(params.add_special_tokens)
            short = processor.tokenizer_for("messages").encode(self.text, add_special_tokens=adds)
        else:
            short = processor.encode_text("messages", self.text, params, add_special_tokens=False)
        tokens, placed = self._place(short)
        first, end = 0, len(tokens)
        if most:
            kept = len(processor.encode(tokens, params))
            first, end = (end - kept, end) if params.truncation_side == "left" else (0, kept)
        for each in placed:
            first = each.end if each.starts[0] < first < each.end else first
            end = each.starts[0] if each.starts[0] < end < each.end else end
        if first >= end:
            raise RequestError("truncate_prompt_tokens", "leaves only a part of an image")
        if (length := end - first) > processor.limits.max_model_len:
            of_images = sum(len(each.starts) * each.image.layout.tokens for each in placed)
            detail = f"the prompt has {length}, and its images take {of_images}"
            raise processor.too_long("messages", detail, length)
        processor.check_ids("messages", short)
        images = (
            replace(tile, start=start - first, end=start - first + each.image.layout.tokens)
            for each in placed
            if first <= each.starts[0] < end
            for start, tile in zip(each.starts, self._loader.tiles(each.image), strict=True)
        )
        return tokens[first:end], tuple(images)

    def _place(self, short: list[int]) -> tuple[list[int], list[_Placed]]:
        """An image token that someone typed is left as one token, which stands for no image."""
        token, token_id = self._loader.processor.token, self._loader.processor.token_id
        owners: list[_Placed | None] = [None] * self._texts[0].count(token)
        placed = [_Placed(image, []) for image in self._images]
        for each, text in zip(placed, self._texts[1:], strict=True):
            owners += [each] * each.image.layout.tiles + [None] * text.count(token)
        if short.count(token_id) != len(owners):
            raise RequestError("messages", f"their text has a form of {token}, beside images")
        tokens: list[int] = []
        next_owner = iter(owners).__next__
        for each_token in short:
            if each_token == token_id and (owner := next_owner()):
                owner.starts.append(len(tokens))
                tokens += [token_id] * owner.image.layout.tokens
            else:
                tokens.append(each_token)
        return tokens, placed
