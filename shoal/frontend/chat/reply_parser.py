"""The reasoning and tool-call parser: splits a reply into blocks while it streams."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import partial

from shoal.frontend.chat.blocks import Block, BlockDelta, BlockWriter, Kind
from shoal.frontend.chat.call_parser import NAME, CallParser, Tools
from shoal.frontend.chat.cursor import Cursor, Step
from shoal.frontend.chat.markup import Channels, ReasoningFormat, ToolCallFormat


@dataclass(frozen=True)
class ReplyFormat:
    """The reasoning and tool calls that one request's reply may hold, beside text."""

    reasoning: ReasoningFormat | None = None
    is_thinking: bool = False  # whether the prompt has already opened the reasoning
    calls: ToolCallFormat | None = None
    tools: Tools = field(default_factory=dict)
    # The most line breaks after reasoning, if a constraint decides the answer's own whitespace.
    gap: int | None = None

    @property
    def channels(self) -> Channels | None:
        forms = [form for form in (self.reasoning, self.calls) if form]
        return next((form.channels for form in forms if form.channels), None)


class ReplyParser:
    """Splits a streamed reply into blocks. A malformed call, or one to no tool, stays text."""

    def __init__(self, expected: ReplyFormat, name: str = "") -> None:
        self.reasoning_end: float = 0  # in the text; infinite while it goes on
        self._expected, self._cursor, self._writer = expected, Cursor(), BlockWriter(name)
        self._is_cut = False
        self._steps = self._reply()

    @property
    def blocks(self) -> list[Block]:
        return self._writer.blocks

    def read(self, text: str, *, is_last: bool, is_cut: bool = False) -> list[BlockDelta]:
        """`is_cut` says that a limit has ended the reply, and not the model."""
        self._cursor.text += text
        self._cursor.is_complete, self._is_cut = is_last, is_cut
        next(self._steps, None)
        return self._writer.take()

    def _reply(self) -> Step[None]:
        if channels := self._expected.channels:
            yield from self._messages(channels)
        else:
            yield from self._answer((yield from self._reasoning()))
        self._writer.finish()

    def _reasoning(self) -> Step[str]:
        """Parses any reasoning. Returns a tag that is still to come, and is no part of the text."""
        cursor, form, calls = self._cursor, self._expected.reasoning, self._expected.calls
        if not form:
            return ""
        if not self._expected.is_thinking:
            yield from cursor.skip()
            if not (yield from cursor.accept(form.opening)):
                cursor.position = 0
                return ""
        self.reasoning_end = math.inf
        write = partial(self._write, "reasoning")
        triggers = calls.triggers if calls else ()
        while found := (yield from cursor.until([form.closing, *triggers], write)):
            if found == form.closing:
                break
            start = cursor.position
            is_call = yield from self._calls(BlockWriter())
            runs_on = form.closing in cursor.text[start : cursor.position]  # as an unfinished draft
            is_meant = is_call and not runs_on and (yield from self._says_no_more(form))
            cursor.position = start
            if is_meant:
                self.reasoning_end = start
                return form.closing
            triggers = () if is_call else triggers
            cursor.position += len(found)
            write(found)
        if (yield from cursor.accept(form.closing)):
            self.reasoning_end = cursor.position
        if self._expected.gap is None:
            yield from cursor.skip()
        for _ in range(self._expected.gap or 0):
            yield from cursor.accept("\n")
        self._writer.drop_spaces()
        is_wrapped = form.answer_opening and (yield from cursor.accept(form.answer_opening))
        return form.answer_closing if is_wrapped else ""

    def _says_no_more(self, form: ReasoningFormat) -> Step[bool]:
        """Whether the model ends with no answer. A call in its reasoning is then no mere draft."""
        yield from self._cursor.until([form.closing], lambda _: None)
        yield from self._cursor.accept(form.closing)
        return not (yield from self._cursor.next_visible()) and not self._is_cut

    def _answer(self, dropped_tag: str) -> Step[None]:
        cursor, form = self._cursor, self._expected.calls
        if form and not form.trigger:
            yield from self._calls(self._writer)
        stops = [*(form.triggers if form else ()), *filter(None, [dropped_tag])]
        while found := (yield from cursor.until(stops, partial(self._write, "text"))):
            if found == dropped_tag:
                cursor.position += len(found)
            elif not (yield from self._calls(self._writer)):
                cursor.position += len(found)
                self._write("text", found)

    def _calls(self, writer: BlockWriter) -> Step[bool]:
        assert self._expected.calls
        return CallParser(self._cursor, self._expected.calls, self._expected.tools, writer).calls()

    def _messages(self, channels: Channels, *, only_reasoning: bool = False) -> Step[None]:
        """Parses Harmony's messages. Text with no header continues the prompt's last message."""
        cursor, form, tools = self._cursor, self._expected.calls, self._expected.tools
        ends = [channels.end, channels.start, channels.channel]  # the first may be left out
        while (yield from cursor.next_visible()):
            start = cursor.position
            header = yield from self._header(channels)
            called = re.search(f"{re.escape(channels.recipient)}({NAME.pattern})", header)
            is_thought = channels.channel + channels.thinking in header and not called
            if only_reasoning and not is_thought:
                cursor.position = start
                return
            kind: Kind = "reasoning" if is_thought and self._expected.reasoning else "text"
            if form and called and called[1] in tools:
                yield from CallParser(cursor, form, tools, self._writer).message(called[1], ends)
            elif self.blocks and self.blocks[-1].kind == kind:
                self._write(kind, "\n\n")
            if called and called[1] not in tools:
                self._write("text", f"{called[0]} ")
            self.reasoning_end = math.inf if is_thought else self.reasoning_end
            yield from cursor.until(ends, partial(self._write, kind))
            if (yield from cursor.accept(channels.end)) or is_thought:
                self._writer.drop_spaces()
            self.reasoning_end = cursor.position if is_thought else self.reasoning_end

    def _header(self, channels: Channels) -> Step[str]:
        """If the model leaves out the tag that ends it, it ends with its channel or recipient."""
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.skip()
        if not (yield from cursor.accept(channels.start, channels.channel, channels.recipient)):
            cursor.position = start
            return ""
        yield from cursor.until([channels.message, channels.end], lambda _: None)
        if not (yield from cursor.accept(channels.message)) and not self._is_cut_here:
            marks = map(re.escape, (channels.channel, channels.recipient, channels.constraint))
            fields = rf"(\s*({re.escape(channels.start)}|({'|'.join(marks)})[\w.:/-]*))* ?"
            header = re.compile(fields).match(cursor.text, start, cursor.position)
            cursor.position = header.end() if header else cursor.position
        return cursor.text[start : cursor.position]

    @property
    def _is_cut_here(self) -> bool:
        return self._is_cut and self._cursor.position == len(self._cursor.text)

    def _write(self, kind: Kind, text: str) -> None:
        if kind == "text" and not self._expected.calls:
            self._writer.append(kind, text)
        else:
            self._writer.append_words(kind, text)


class ReasoningSplitter(ReplyParser):
    """Separates reasoning, with its tags, from the answer, which alone stop strings apply to."""

    def __init__(self, expected: ReplyFormat) -> None:
        self._is_answering, self._given = False, 0  # characters
        super().__init__(replace(expected, calls=None))

    def __call__(self, text: str, is_last: bool) -> tuple[str, str]:
        """The text that is newly known to be reasoning, and to be the answer."""
        if self._is_answering:
            return "", text
        self.read(text, is_last=is_last)
        cursor, start = self._cursor, self._given
        is_between = self._expected.channels and self.reasoning_end < math.inf
        if is_between or not self.reasoning_end:  # the cursor may have looked ahead
            self._given = int(self.reasoning_end)
        else:
            self._given = cursor.position
        answer = cursor.text[self._given :] if self._is_answering else ""
        return cursor.text[start : self._given], answer

    def _reply(self) -> Step[None]:
        if channels := self._expected.channels:
            yield from self._messages(channels, only_reasoning=True)
        else:
            yield from self._reasoning()
        self._is_answering = True
