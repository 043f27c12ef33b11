"""From the names that layers give their tensors, which are Llama's, to a checkpoint's own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

# Where a checkpoint may keep the decoder, and its head then.
HEADS_BY_ROOT = {
    "model": "lm_head",
    "backbone": "lm_head",
    "model.language_model": "lm_head",
    "model.text_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


@dataclass(frozen=True)
class Spelling:
    """Renames a module or a tensor. Of the `parts` that match between dots, the longest wins."""

    parts: Mapping[str, str] = field(default_factory=dict)
    root: str = "model"  # empty in a base model's checkpoint
    lacks_head: bool = False  # a base model's checkpoint may also keep its root

    @property
    def is_bare(self) -> bool:
        """Whether the checkpoint is of a base model, which was saved with no head."""
        return self.lacks_head or not self.root

    def __call__(self, name: str) -> str:
        name = self._pattern.sub(lambda part: self.parts[part[0]], name) if self.parts else name
        first, dot, rest = name.partition(".")
        renamed = {"model": self.root, "lm_head": HEADS_BY_ROOT.get(self.root, "lm_head")}
        return (renamed.get(first, first) + dot + rest).removeprefix(".")

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        parts = "|".join(map(re.escape, sorted(self.parts, key=len, reverse=True)))
        return re.compile(rf"(?<![^.])(?:{parts})(?![^.])")
