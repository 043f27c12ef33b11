"""The draft tokens that a model samples for one step."""

import torch
from torch import Tensor


class DraftSamples:
    """On an accelerator they stay there, and plans have placeholders for them: ~i for the i-th.

    So drafting and verifying are queued without a wait, and they come back with the step's tokens.
    """

    def __init__(self, *, on_device: bool = False) -> None:
        self._on_device = on_device
        self.tensor: Tensor | None = None  # [tokens] in int32, of those on the device
        self.values: list[int] = []  # the same, once they have come back

    def add(self, tokens: Tensor) -> list[int]:
        """Returns the ids that stand for them. A sample that failed is run as token 0."""
        if not self._on_device:
            return [max(token, 0) for token in tokens.tolist()]
        self.tensor = tokens if self.tensor is None else torch.cat([self.tensor, tokens])
        return [~index for index in range(len(self.tensor) - len(tokens), len(self.tensor))]

    def known(self, ids: list[int]) -> list[int]:
        """The tokens that the ids stand for, leaving out any that never came back."""
        values = self.values
        return [each if each >= 0 else values[~each] for each in ids if ~each < len(values)]
