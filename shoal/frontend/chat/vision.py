"""Renders a chat that has images, for a model that takes them or for one that doesn't."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from shoal.config import EngineConfig
from shoal.errors import RequestError
from shoal.frontend.chat.markup import ToolCallFormat
from shoal.frontend.chat.request import ChatRequest, Message
from shoal.frontend.chat.template import image_indices, render_prompt
from shoal.frontend.chat.template_probe import IMAGE_SLOT, TemplateProbe
from shoal.frontend.images.limits import ImageTotalError
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.images.parts import with_images_as
from shoal.models.hub import model_folder

if TYPE_CHECKING:
    from shoal.frontend.images.loader import ImageLoader
    from shoal.frontend.images.prompt import ImagePrompt

_LEFT_OUT = "[image left out: this model reads only text]"


class ImagesDeferred(Exception):
    """A request has images, and is to be read again on a thread that may take long over them."""

    def __init__(self, *, needs_fetching: bool) -> None:
        self.needs_fetching = needs_fetching


def without_images(request: ChatRequest) -> ChatRequest:
    """A tool's images are left out with a note, so that an agent can go on. Others are refused."""
    for part in request.images:
        if not part.is_result:
            has = f"message {part.message} has a part of type {part.given['type']!r}"
            raise RequestError("messages", f"{has}, and this model takes no images")
    messages: list[Message] = [
        {**message, "content": with_images_as(_LEFT_OUT, message["content"])}
        for message in request.messages
    ]
    return replace(request, messages=messages, images=())


class ImageRenderer:
    """Renders one model's chats that have images. What it needs is loaded for the first of them."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._lock = config, threading.Lock()
        self._loader: ImageLoader | None = None
        self._slotted: dict[TemplateProbe, TemplateProbe] = {}

    def check_count(self, request: ChatRequest) -> None:
        count, most = len(image_indices(request.messages)), self._config.max_images
        if count > most:
            raise ImageTotalError("messages", f"they have {count} images, and max_images is {most}")

    def render(
        self,
        request: ChatRequest,
        template: TemplateProbe,
        calls: ToolCallFormat,
        domains: MediaDomains,
    ) -> "ImagePrompt":
        with self._lock:
            # Slow, and a server that gets only text is spared it.
            from shoal.frontend.images.loader import ImageLoader
            from shoal.frontend.images.processors import load_processor
            from shoal.frontend.images.prompt import ImagePrompt

            if not self._loader:
                folder = model_folder(self._config, weights=False)
                options = self._config.mm_processor_kwargs
                self._loader = ImageLoader(load_processor(folder, template.tokenizer, options))
            if template not in self._slotted:
                source = template.source.replace(self._loader.processor.token, IMAGE_SLOT)
                self._slotted[template] = TemplateProbe(template.tokenizer, source)
        text, parts = render_prompt(request, self._slotted[template], calls)
        texts = text.split(IMAGE_SLOT)
        if len(texts) - 1 != len(parts):
            wrote = f"the chat template wrote {self._loader.processor.token} {len(texts) - 1} times"
            raise RequestError("messages", f"{wrote} for their {len(parts)} images")
        return ImagePrompt(texts, self._loader.open(parts, domains), self._loader)
