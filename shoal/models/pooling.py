"""What a model can be asked for. It is plain data, which a replica tells its gateways."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Task = Literal["generate", "embed", "score"]


@dataclass(frozen=True)
class Pooling:
    """What makes a sequence's hidden states one result, and how its text is prepared."""

    task: Task
    mode: str
    width: int  # of the result
    normalises: bool = False  # an embedding to a length of 1, or a score by a sigmoid
    max_tokens: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes for a text, by name
    default_prompt: str = ""
    dimensions: int | None = None  # that an embedding keeps, by default
    token_types: int = 0  # that an encoder tells apart
