"""The description of a model family's tool calls and reasoning.

The parser, the grammar and the text of earlier calls are all derived from it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

TAG = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # a tokenizer may have one token for it


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def marks_in(text: str) -> tuple[str, ...]:
    """Its tags and punctuation, in order. The parser takes any whitespace between them."""
    parts = ([part] if TAG.fullmatch(part) else part.split() for part in TAG.split(text))
    return tuple(mark for marks in parts for mark in marks)


@dataclass(frozen=True)
class JsonArguments:
    """Arguments as a JSON object."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_json(arguments)


@dataclass(frozen=True)
class BareKeyArguments:
    """Arguments as JSON with sorted, bare keys, and with nothing escaped between two `quote`s."""

    quote: str

    def write(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.write(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else as_json(value)


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument in tags of its own. A string stands as it is, and any other value is JSON.

    An argument is: before, its key, between, padding, its value, padding, after.
    """

    before: str
    between: str
    after: str
    padding: str = ""
    between_json: str | None = None  # if the format itself says that a value is no string

    @cached_property
    def closing_tag(self) -> str:
        return marks_in(self.after)[0]

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            between = self.between if is_string else self.between_json or self.between
            text = self.padding + (value if is_string else as_json(value)) + self.padding
            written.append(self.before + key + between + text + self.after)
        return "".join(written)


@dataclass(frozen=True)
class Channels:
    """Harmony's markup: a reply is several messages, and each one's header says what it holds."""

    start: str = "<|start|>assistant"
    channel: str = "<|channel|>"
    recipient: str = "to=functions."
    constraint: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"
    thinking: str = "analysis"  # the channel of reasoning

    def header(self, channel: str) -> str:
        return self.channel + channel + self.message


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model family writes tool calls: the choices of `--tool-call-parser`.

    Calls are: opening, then (before, a call, after) with separators, then closing. A call is a JSON
    object with its name and arguments or, with `between`, the bare name, that, and the arguments.
    """

    marker: str  # which its chat templates hold
    opening: str = ""
    before: str = ""
    between: str | None = None
    arguments: JsonArguments | BareKeyArguments | TaggedArguments = JsonArguments()
    after: str = ""
    separator: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    name_prefix: str = ""
    number_prefix: str | None = None  # if the name is followed by the call's number
    other_triggers: tuple[str, ...] = ()  # that models write in place of `trigger`
    later_triggers: tuple[str, ...] = ()  # with which calls begin if a model leaves `trigger` out
    other_tags: tuple[str, ...] = ()
    end_tag: str | None = None  # with which the model waits for results, as with its end token
    call_id: str | None = None  # the ids that its template needs, from `name` and `number`
    sorts_results: bool = False  # into the order of their calls, which is all that pairs them
    channels: Channels | None = None

    @cached_property
    def trigger(self) -> str | None:
        """The mark that begins the calls. Without one, a reply is all text or all calls."""
        return next(iter(marks_in(self.opening + self.before)), None)

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """All that the parser takes for the beginning of calls."""
        return (*filter(None, [self.trigger]), *self.other_triggers, *self.later_triggers)

    @cached_property
    def marks(self) -> tuple[str, ...]:
        """The tags and punctuation that may stand around a call, longest first."""
        first = marks_in(" ".join((self.opening, self.before, *self.other_triggers)))
        return _longest_first(*first, *self.later_marks)

    @cached_property
    def later_marks(self) -> tuple[str, ...]:
        """The marks that end a call, and don't begin the next."""
        return _longest_first(*marks_in(f"{self.after} {self.separator} {self.closing}"))

    @cached_property
    def sample(self) -> str:
        """A text with all of the format's markup."""
        calls = self.write([{"name": "f", "arguments": {"a": "b", "c": 1}}] * 2)
        return " ".join((calls, *self.other_triggers, *self.other_tags))

    @property
    def tags(self) -> list[str]:
        return TAG.findall(self.sample)

    def around_arguments(self, name: str, number: int = 0) -> tuple[str, str]:
        if self.between is None:
            return f'{{"name": "{name}", "{self.arguments_key}": ', "}"
        numbered = f"{self.number_prefix}{number}" if self.number_prefix else ""
        return self.name_prefix + name + numbered + self.between, ""

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        """The calls as the model would write them. Each has a `name` and `arguments`."""
        calls = []
        for number, function in enumerate(functions):
            head, tail = self.around_arguments(function["name"], number)
            arguments = self.arguments.write(function["arguments"])
            calls.append(self.before + head + arguments + tail + self.after)
        return self.opening + self.separator.join(calls) + self.closing


def _longest_first(*marks: str) -> tuple[str, ...]:
    return tuple(sorted(dict.fromkeys(marks), key=len, reverse=True))


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a model family's reasoning: the choices of `--reasoning-parser`."""

    marker: str  # which its chat templates hold
    opening: str = "<think>"
    closing: str = "</think>"
    answer_opening: str = ""
    answer_closing: str = ""
    channels: Channels | None = None

    @property
    def sample(self) -> str:
        """A text with all of the format's markup."""
        return self.opening + self.closing + self.answer_opening + self.answer_closing

    @property
    def tags(self) -> list[str]:
        return TAG.findall(self.opening + self.closing)
