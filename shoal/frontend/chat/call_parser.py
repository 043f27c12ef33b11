"""Parses a run of tool calls while it streams. In any format, their arguments come out as JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pydantic_core

from shoal.frontend.chat.blocks import BlockWriter
from shoal.frontend.chat.cursor import Cursor, Step, Write
from shoal.frontend.chat.lenient_json import JsonReader, escaped, whole_value
from shoal.frontend.chat.markup import (
    TAG,
    BareKeyArguments,
    TaggedArguments,
    ToolCallFormat,
    as_json,
    marks_in,
)
from shoal.frontend.chat.schema_types import Schema, argument_branches, typed_json
from shoal.frontend.chat.tools import INPUT

NAME = re.compile(r"[\w.:/-]+")
_LONGEST_NAME = 256  # with any number
_IN_A_KEY = re.compile(r'[^<>"\n]')
_ARGUMENTS_KEYS = ("arguments", "parameters")  # models of either habit slip into the other
_KEYS_BESIDE_A_CALL = ("name", "type", "id")

Tools = Mapping[str, Schema | None]  # each one's parameters, by its name


class CallParser:
    """Reads the calls at a cursor into blocks. A call to no known tool is not a call."""

    def __init__(
        self, cursor: Cursor, form: ToolCallFormat, tools: Tools, writer: BlockWriter
    ) -> None:
        self._cursor, self._form, self._tools, self._writer = cursor, form, tools, writer
        self._written: list[str] = []  # of the open call's arguments

    def calls(self) -> Step[bool]:
        """Parses a run of calls. If there is none, it returns False and the cursor stays put."""
        cursor, form, is_found = self._cursor, self._form, False
        end = cursor.position
        yield from cursor.skip(*form.marks)
        is_tagged = bool(form.trigger or TAG.search(cursor.text, end, cursor.position))
        while (
            yield from self._json_call(is_certain=is_tagged or is_found)
            if form.between is None
            else self._named_call(form.between)
        ):
            yield from self._skip_ending()
            end, is_found = cursor.position, True
            yield from cursor.skip(*form.marks)
            # Else the text after the calls could be taken for one, if it began with a tool's name.
            if form.between is not None and not cursor.text[end : cursor.position].strip():
                break
        cursor.position = end
        return is_found

    def _arguments(self, name: str) -> Step[None]:
        """Opens a call, and parses its arguments."""
        self._open(name)
        syntax = self._form.arguments
        if isinstance(syntax, TaggedArguments):
            is_whole = yield from self._tagged_arguments(syntax, self._tools[name])
        else:
            quote = syntax.quote if isinstance(syntax, BareKeyArguments) else ""
            is_whole = yield from self._json(self._write, quote)
        self._close(is_whole=is_whole)

    def message(self, name: str, ends: Sequence[str]) -> Step[None]:
        """A call that is a message of its own. A body that is no object is the tool's input."""
        yield from self._cursor.skip()
        if (yield from self._cursor.peek()) in ("{", ""):
            return (yield from self._arguments(name))
        self._open(name)
        self._write(f'{{"{INPUT}": "')
        yield from self._cursor.until(ends, lambda text: self._write(escaped(text)))
        self._write('"}')

    def _open(self, name: str) -> None:
        self._writer.open_call(name)
        self._written.clear()

    def _write(self, text: str) -> None:
        self._writer.append("call", text)
        self._written.append(text)

    def _close(self, *, is_whole: bool) -> None:
        """Arguments that couldn't be mended are no more use than those that were cut off."""
        self._writer.blocks[-1].is_cut = True
        with suppress(ValueError, RecursionError):
            json.loads("".join(self._written))
            self._writer.blocks[-1].is_cut = not is_whole

    def _json(self, write: Write, raw_quote: str = "") -> Step[bool]:
        return JsonReader(self._cursor, write, raw_quote, self._form.marks).value()

    def _skip_ending(self) -> Step[None]:
        """The marks after a call. Once a tag has closed all calls, they are ordinary text."""
        cursor, last_tag = self._cursor, TAG.findall(self._form.closing)[-1:]
        yield from cursor.skip(*(mark for mark in self._form.later_marks if mark not in last_tag))
        yield from cursor.skip(*last_tag)

    def _named_call(self, between: str) -> Step[bool]:
        """A bare name, and then its arguments."""
        cursor, form = self._cursor, self._form
        yield from cursor.accept(form.name_prefix)
        name = yield from cursor.run(NAME, _LONGEST_NAME)
        if form.number_prefix:
            name = re.sub(rf"{re.escape(form.number_prefix)}\d+$", "", name)
        if name not in self._tools:
            return False
        if (yield from cursor.accept(*form.other_tags)):  # and the call's id
            yield from cursor.run(NAME, _LONGEST_NAME)
        if not (yield from cursor.accept_marks(marks_in(between))):
            return False
        yield from cursor.skip()
        if isinstance(syntax := form.arguments, TaggedArguments):
            is_call = yield from self._sees_next(syntax)
        else:
            is_call = yield from cursor.sees("{")
        if is_call:
            yield from self._arguments(name)
        return is_call

    def _tagged_arguments(self, syntax: TaggedArguments, parameters: Schema | None) -> Step[bool]:
        cursor, write, comma = self._cursor, self._write, ""
        write("{")
        while (yield from cursor.accept_marks(marks_in(syntax.before))):
            key = (yield from cursor.run(_IN_A_KEY, _LONGEST_NAME)).strip()
            options = argument_branches(parameters, key)
            if (yield from cursor.accept_marks(marks_in(syntax.between))):
                options = [{"type": "string"}] if syntax.between_json else options
            elif (yield from cursor.accept_marks(marks_in(syntax.between_json or syntax.between))):
                options = []
            else:
                return False
            write(f"{comma}{as_json(key)}: ")
            comma = ", "
            if not (yield from self._tagged_value(syntax, options)):
                return False
        yield from cursor.skip()
        if is_whole := (yield from cursor.accept(*self._call_ends)):
            write("}")
        return is_whole

    def _tagged_value(self, syntax: TaggedArguments, options: list[Schema]) -> Step[bool]:
        """A string streams. Any other value must be whole before its type is known."""
        write, parts = self._write, list[str]()
        if {option.get("type") for option in options} == {"string"}:
            write('"')
            is_whole = yield from self._raw_value(syntax, lambda text: write(escaped(text)))
            write('"' * is_whole)
        else:
            is_whole = yield from self._raw_value(syntax, parts.append)
            write(typed_json("".join(parts), options) if is_whole else "".join(parts))
        return is_whole

    def _raw_value(self, syntax: TaggedArguments, write: Write) -> Step[bool]:
        """A value may hold tags. Its own closing tag is the one that the format goes on from."""
        cursor, tags = self._cursor, (syntax.closing_tag, self._call_ends[0])
        yield from cursor.accept(syntax.padding)
        endings = [padding + tag for padding in (syntax.padding, "") for tag in tags]
        while found := (yield from cursor.until(endings, write)):
            start = cursor.position
            if found.endswith(syntax.closing_tag):
                cursor.position += len(found)
                if (yield from self._sees_next(syntax)):
                    return True
            else:  # the model may have left the closing tag out of its last argument
                yield from cursor.skip(*self._form.later_marks)
                if not (yield from cursor.peek()) or (yield from self._accept_next_call()):
                    cursor.position = start
                    return True
            cursor.position = start + len(found)
            write(found)
        return False

    def _accept_next_call(self) -> Step[bool]:
        is_begun = yield from self._cursor.accept_marks(marks_in(self._form.before))
        return is_begun and (yield from self._cursor.run(NAME, _LONGEST_NAME)) in self._tools

    def _sees_next(self, syntax: TaggedArguments) -> Step[bool]:
        """Whether another argument comes next, or the end of the call or of the text."""
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.skip()
        is_seen = (
            (yield from cursor.accept_marks(marks_in(syntax.before)))
            or (yield from cursor.accept(*self._call_ends))
            or not (yield from cursor.next_visible())
        )
        cursor.position = start
        return is_seen

    @property
    def _call_ends(self) -> tuple[str, ...]:
        """Any of them ends a call, since a model may leave the first out."""
        return marks_in(self._form.after)

    def _json_call(self, *, is_certain: bool) -> Step[bool]:
        """Arguments stream if they are an object that follows the name, and else come whole.

        Unless a call `is_certain` to come, an object may be an answer that has a `name`. It is
        then a call only if it has arguments, and no key of its own before them.
        """
        cursor, name, is_open = self._cursor, "", False
        arguments: object = None
        if not (yield from cursor.accept("{")):
            return False
        while key := (yield from self._key()):
            are_arguments = key in _ARGUMENTS_KEYS and not is_open
            if are_arguments and name and (yield from cursor.sees("{")):
                is_open = True
                yield from self._arguments(name)
                continue
            if not (is_certain or is_open or are_arguments or key in _KEYS_BESIDE_A_CALL):
                return False
            value = yield from self._value()
            if are_arguments:
                arguments = value or {}
            elif key == "name" and not name:
                if not isinstance(value, str) or value not in self._tools:
                    return False
                name = value
        is_closed = yield from cursor.accept("}")
        is_whole = arguments or (is_closed and (is_certain or arguments is not None))
        if is_open or not (is_whole and name):
            return is_open
        self._open(name)
        self._write(_mended(arguments) if isinstance(arguments, str) else as_json(arguments or {}))
        self._close(is_whole=is_closed or not isinstance(arguments, str))
        return True

    def _key(self) -> Step[object]:
        yield from self._cursor.skip(",")
        if (yield from self._cursor.peek()) not in ('"', "'"):
            return None
        key = yield from self._value()
        yield from self._cursor.skip(":")
        return key

    def _value(self) -> Step[object]:
        """Decoded or, if it is no JSON, as it stands."""
        parts: list[str] = []
        yield from self._json(parts.append)
        try:
            value: object = pydantic_core.from_json("".join(parts), allow_inf_nan=False)
        except ValueError:
            return "".join(parts)
        return value


def _mended(arguments: str) -> str:
    with suppress(ValueError):
        return whole_value(arguments)
    return arguments
