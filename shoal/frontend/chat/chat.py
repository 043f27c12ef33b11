"""Turns a chat request into a prompt, a grammar and a parser for each reply."""

import copy
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Self

from shoal.config import EngineConfig
from shoal.errors import ContextLengthError, RequestError, ShoalError
from shoal.frontend.chat.blocks import Block, BlockDelta, Kind
from shoal.frontend.chat.formats import TOOL_CALL_FORMATS, reasoning_format
from shoal.frontend.chat.markup import ToolCallFormat
from shoal.frontend.chat.reply_grammar import ReplyGrammar, constrains_calls
from shoal.frontend.chat.reply_parser import ReasoningSplitter, ReplyFormat, ReplyParser
from shoal.frontend.chat.request import ChatRequest
from shoal.frontend.chat.template import image_indices, render_prompt
from shoal.frontend.chat.template_probe import TemplateProbe
from shoal.frontend.chat.thinking_budget import ThinkingBudgets
from shoal.frontend.chat.truncation import truncated
from shoal.frontend.chat.vision import ImageRenderer, ImagesDeferred, without_images
from shoal.frontend.grammar.lark_text import Speller
from shoal.frontend.images.limits import ImageTotalError
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.output_state import Delta, OutputState
from shoal.frontend.sampling_params import SamplingParams

if TYPE_CHECKING:
    from shoal.frontend.images.prompt import ImagePrompt

UNKNOWN_CALL_FORMAT = (
    "the chat template writes tool calls in a format that Shoal can't parse, so requests with "
    "tools are refused; --tool-call-parser can name a format"
)
_ANSWER_SHARE = 4  # truncation leaves an answer up to a quarter of the context


@dataclass(frozen=True)
class Reply:
    """One choice of a chat request: its output, and the parser that splits it into blocks."""

    answer: OutputState
    parser: ReplyParser

    @property
    def blocks(self) -> list[Block]:
        """The reasoning, text and tool calls found so far by `read`."""
        return self.parser.blocks

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def has_whole_calls(self) -> bool:
        """Whether it made calls, and a client can run them all."""
        return bool(self.calls) and not any(call.is_cut for call in self.calls)

    @property
    def reasoning_tokens(self) -> int:
        return bisect_left(self.answer.whole.text_offsets, self.parser.reasoning_end)

    def read(self, delta: Delta) -> list[BlockDelta]:
        """Parses the answer's next delta, or else the whole answer at once."""
        reason = delta.finish_reason
        return self.parser.read(delta.text, is_last=reason is not None, is_cut=reason == "length")

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)


class Chat:
    """Renders, tokenises and constrains one model's chat requests, or raises `RequestError`."""

    def __init__(self, processor: InputProcessor, config: EngineConfig) -> None:
        self.processor, tokenizer = processor, processor.tokenizer
        self.source = config.chat_template or (tokenizer and tokenizer.chat_template()) or None
        for_tools = config.chat_template or (tokenizer and tokenizer.chat_template(with_tools=True))
        self._parser_name = config.tool_call_parser
        self._reasoning = reasoning_format(config.reasoning_parser, self.source or "")
        self._budgets = (
            self._reasoning and tokenizer and ThinkingBudgets(tokenizer, self._reasoning)
        )
        self._images = ImageRenderer(config)
        self._domains, self._defers_images = MediaDomains(), False
        self._tags_in = lru_cache(self._find_tags)
        self._templates: dict[bool, TemplateProbe] = {}  # by whether there are tools
        if tokenizer and self.source and for_tools:
            self._templates[False] = TemplateProbe(tokenizer, self.source)
            self._templates[True] = TemplateProbe(tokenizer, for_tools)
            if config.chat_template and (error := self._templates[False].syntax_error()):
                raise ShoalError(f"option chat_template: {error}")

    @cached_property
    def call_format(self) -> ToolCallFormat | None:
        """None if the template writes calls in a format that isn't known."""
        if self._parser_name != "auto":
            return TOOL_CALL_FORMATS[self._parser_name]
        if not self._templates:
            return TOOL_CALL_FORMATS["hermes"]
        return self._templates[True].call_format()

    def fetching_from(self, domains: MediaDomains) -> Self:
        """A copy that fetches images from these hosts, and shares all else."""
        chat = copy.copy(self)
        chat._domains = domains
        return chat

    def deferring_images(self) -> Self:
        """A copy that raises `ImagesDeferred` where it would read an image."""
        chat = copy.copy(self)
        chat._defers_images = True
        return chat

    def render(self, request: ChatRequest) -> str:
        """The prompt. Add no special tokens to it: the template writes any BOS itself."""
        return self._render(request)[0]

    def tokenize(self, request: ChatRequest, *, add_special_tokens: bool = False) -> list[int]:
        """The prompt's tokens, though they may not fit the context. No image is decoded."""
        text, with_images = self._render(request)
        self.processor.check_text("messages", [text])
        tokenizer = self.processor.tokenizer_for("messages")
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return with_images.expanded(tokens) if with_images else tokens

    def _render(self, request: ChatRequest) -> "tuple[str, ImagePrompt | None]":
        self.processor.check_task("generate")
        self.processor.tokenizer_for("messages")
        if not self._templates:
            advice = "send a plain prompt, or give it one with --chat-template"
            raise RequestError("messages", f"this model has no chat template; {advice}")
        if request.tools and not self.call_format:
            raise RequestError("tools", UNKNOWN_CALL_FORMAT)
        calls = self.call_format or TOOL_CALL_FORMATS["hermes"]
        template = self._templates[bool(request.tools)]
        if request.images and not self.processor.limits.takes_images:
            request = without_images(request)
        if not request.images or not image_indices(request.messages):
            return render_prompt(request, template, calls)[0], None
        self._images.check_count(request)
        if self._defers_images:
            raise ImagesDeferred(needs_fetching=any(part.is_remote for part in request.images))
        prompt = self._images.render(request, template, calls, self._domains)
        return prompt.text, prompt

    def truncated(self, request: ChatRequest, params: SamplingParams) -> ChatRequest:
        """Without as many of its oldest turns as leaves room for an answer."""
        context = self.processor.limits.max_model_len
        share = context // _ANSWER_SHARE
        most = context - min(params.max_tokens or share, share)

        def fits(shorter: ChatRequest) -> bool:
            try:
                text, with_images = self._render(shorter)
                tokens = self._encode(text, None)
                return len(with_images.expanded(tokens) if with_images else tokens) <= most
            except (ContextLengthError, ImageTotalError):
                return False

        return truncated(request, fits)

    def open_replies(
        self, request: ChatRequest, params: SamplingParams, name: str = ""
    ) -> list[Reply]:
        """One reply for each choice. `max_tokens` is cut to what is left of the context.

        The blocks' ids follow from `name`, if there is one.
        """
        processor, (text, with_images) = self.processor, self._render(request)
        prompt, images = (
            with_images.encode(processor, params)
            if with_images
            else (self._encode(text, params), ())
        )
        expected = self._expected(request, text)
        if params.constraint and request.continues:
            raise RequestError(params.constraint, "can't be held to in a message that is continued")
        if params.constraint and (expected.reasoning or expected.calls):
            constraint = processor.grammar_of(params)  # one that can't be met is refused now
            if constraint and params.json_schema is None:
                # Where the answer may itself begin with a line break, none can be told from it.
                gap = 0 if processor.may_begin_with(constraint, "\n") else 2
                expected = replace(expected, gap=gap)
        markup = " ".join(form.sample for form in (expected.reasoning, expected.calls) if form)
        tags, grammar, budget = self._tags_in(markup), None, None
        if params.constraint or constrains_calls(request):
            field = params.constraint if params.constraint and not request.forced else "tools"
            rules = ReplyGrammar(expected, Speller(tags)).rules(request, params)
            grammar = processor.grammar(field, rules)
        if expected.reasoning and self._budgets and params.thinking_token_budget >= 0:
            budget = self._budgets.of(
                params.thinking_token_budget, is_thinking=expected.is_thinking
            )
        answers = processor.open_answers(
            prompt,
            self._for_the_engine(params, len(prompt), expected.calls),
            grammar=grammar,
            thinking_budget=budget,
            shown_ids=frozenset(tags.values()),
            new_splitter=partial(_splitter, expected, params.stop),
            images=images,
        )
        return [
            Reply(answer, ReplyParser(expected, name and f"{name}/{choice}"))
            for choice, answer in enumerate(answers)
        ]

    def _encode(self, text: str, params: SamplingParams | None) -> list[int]:
        return self.processor.encode_text("messages", text, params, add_special_tokens=False)

    def _find_tags(self, markup: str) -> dict[str, int]:
        tags = self.processor.tokenizer_for("messages").tags
        return {tag: token for tag, token in tags.items() if tag in markup}

    def _for_the_engine(
        self, params: SamplingParams, prompt_length: int, calls: ToolCallFormat | None
    ) -> SamplingParams:
        changes: dict[str, object] = {"thinking_token_budget": -1}
        if params.max_tokens:  # agents choose it for a far longer context
            room = max(self.processor.limits.max_model_len - prompt_length, 1)
            changes["max_tokens"] = min(params.max_tokens, room)
        if calls and calls.end_tag and not params.ignore_eos:
            ends = self._tags_in(calls.end_tag).values()
            changes["stop_token_ids"] = [*params.stop_token_ids, *ends]
        return params.model_copy(update=changes)

    def _expected(self, request: ChatRequest, prompt: str) -> ReplyFormat:
        """The prompt's end shows whether the template has opened the reasoning, or skipped it."""
        reasoning, is_thinking = self._reasoning, False
        if reasoning:
            end = request.messages[-1]["content"] if request.continues else ""
            is_begun = end.rfind(reasoning.opening) > end.rfind(reasoning.closing)
            is_thinking = is_begun or prompt.rstrip().endswith(reasoning.opening)
            is_skipped = not reasoning.channels and prompt.rstrip().endswith(reasoning.closing)
            if not is_thinking and (end or is_skipped):
                reasoning = None
        calls = self.call_format if request.tools else None
        tools = {tool.name: tool.parameters for tool in request.callable_tools}
        return ReplyFormat(reasoning, is_thinking, calls, tools)


def _splitter(expected: ReplyFormat, stops: list[str]) -> ReasoningSplitter | None:
    """None if stop strings apply to the reasoning too, as when one names its closing tag."""
    reasoning = expected.reasoning
    if not reasoning or not stops or any(reasoning.closing in stop for stop in stops):
        return None
    return ReasoningSplitter(expected)
