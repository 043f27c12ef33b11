"""How each family writes its tool calls and its reasoning. The names are vLLM's, if it has one."""

from dataclasses import replace

from shoal.frontend.chat.markup import (
    BareKeyArguments,
    Channels,
    ReasoningFormat,
    TaggedArguments,
    ToolCallFormat,
)

_HARMONY = Channels()
_DEEPSEEK_SEP = "<｜tool▁sep｜>"
_DEEPSEEK_BEGIN, _DEEPSEEK_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_OPENING, _DEEPSEEK_CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

_QWEN3_CODER = ToolCallFormat(
    marker="<parameter=",
    before="<tool_call>\n<function=",
    between=">\n",
    arguments=TaggedArguments("<parameter=", ">", "</parameter>\n", padding="\n"),
    after="</function>\n</tool_call>",
    separator="\n",
    later_triggers=("<function=",),
)


def _dsml(calls: str, space: str = "") -> ToolCallFormat:
    """DeepSeek's markup, whose outer tag each version renames."""
    tag = f"｜DSML｜{space}"
    return ToolCallFormat(
        marker="DSML",
        opening=f"<{tag}{calls}>\n",
        before=f'<{tag}invoke name="',
        between='">\n',
        arguments=TaggedArguments(
            f'<{tag}parameter name="',
            '" string="true">',
            f"</{tag}parameter>\n",
            between_json='" string="false">',
        ),
        after=f"</{tag}invoke>\n",
        closing=f"</{tag}{calls}>",
        sorts_results=True,
    )


def _glm(gap: str) -> ToolCallFormat:
    return ToolCallFormat(
        marker="<arg_key>",
        before="<tool_call>",
        between=gap,
        arguments=TaggedArguments("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        after="</tool_call>",
        separator=gap,
        end_tag="<|observation|>",
    )


# Where a template names several markers and writes no call, the first here is its format.
TOOL_CALL_FORMATS = {
    "granite": ToolCallFormat(
        marker="<|tool_call|>",
        opening="<|tool_call|>[",
        separator=", ",
        closing="]",
        other_triggers=("<tool_call>",),
    ),
    "qwen3_coder": _QWEN3_CODER,
    "seed_oss": replace(
        _QWEN3_CODER,
        before="<seed:tool_call>\n<function=",
        arguments=TaggedArguments("<parameter=", ">", "</parameter>\n"),
        after="</function>\n</seed:tool_call>",
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "hermes": ToolCallFormat(
        marker="<tool_call>", before="<tool_call>\n", after="\n</tool_call>", separator="\n"
    ),
    "mistral_v11": ToolCallFormat(
        marker="[ARGS]",
        before="[TOOL_CALLS]",
        between="[ARGS]",
        other_tags=("[CALL_ID]",),
        call_id="{number:09}",
    ),
    "mistral": ToolCallFormat(
        marker="[TOOL_CALLS]",
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        call_id="{number:09}",
    ),
    "deepseek_v3": ToolCallFormat(
        marker="```json",
        opening=_DEEPSEEK_OPENING,
        before=_DEEPSEEK_BEGIN,
        name_prefix=f"function{_DEEPSEEK_SEP}",
        between="\n```json\n",
        after=f"\n```{_DEEPSEEK_END}",
        separator="\n",
        closing=_DEEPSEEK_CLOSING,
    ),
    "deepseek_v31": ToolCallFormat(
        marker=_DEEPSEEK_SEP,
        opening=_DEEPSEEK_OPENING,
        before=_DEEPSEEK_BEGIN,
        between=_DEEPSEEK_SEP,
        after=_DEEPSEEK_END,
        closing=_DEEPSEEK_CLOSING,
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", space=" "),
    "minimax_m2": ToolCallFormat(
        marker="<minimax:tool_call>",
        opening="<minimax:tool_call>\n",
        before='<invoke name="',
        between='">\n',
        arguments=TaggedArguments('<parameter name="', '">', "</parameter>\n"),
        after="</invoke>\n",
        closing="</minimax:tool_call>",
    ),
    "minimax": ToolCallFormat(
        marker="<tool_calls>", opening="<tool_calls>\n", separator="\n", closing="\n</tool_calls>"
    ),
    "kimi_k2": ToolCallFormat(
        marker="<|tool_call_argument_begin|>",
        opening="<|tool_calls_section_begin|>",
        before="<|tool_call_begin|>",
        name_prefix="functions.",
        number_prefix=":",
        between="<|tool_call_argument_begin|>",
        after="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        later_triggers=("<|tool_call_begin|>",),
        call_id="functions.{name}:{number}",
    ),
    "gemma4": ToolCallFormat(
        marker="<|tool_call>",
        before="<|tool_call>",
        name_prefix="call:",
        between="",
        arguments=BareKeyArguments('<|"|>'),
        after="<tool_call|>",
        end_tag="<|tool_response>",
    ),
    "openai": ToolCallFormat(
        marker=_HARMONY.message,
        before=f"{_HARMONY.channel}commentary {_HARMONY.recipient}",
        between=f" {_HARMONY.constraint}json{_HARMONY.message}",
        separator=_HARMONY.end + _HARMONY.start,
        end_tag="<|call|>",
        channels=_HARMONY,
    ),
    "nemotron_json": ToolCallFormat(
        marker="<TOOLCALL>", opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"
    ),
    "functionary": ToolCallFormat(
        marker="</function>", before="<function=", between=">", after="</function>"
    ),
    "llama3_json": ToolCallFormat(
        marker="<|start_header_id|>",
        separator="; ",
        arguments_key="parameters",
        other_triggers=("<|python_tag|>",),
    ),
}

_THINK = ReasoningFormat(marker="</think>")

REASONING_FORMATS = {
    "granite_v33": ReasoningFormat(
        marker="<response></response>",
        answer_opening="<response>",
        answer_closing="</response>",
    ),
    "granite": ReasoningFormat(
        marker="Here is my thought process:",
        opening="Here is my thought process:",
        closing="Here is my response:",
    ),
    "qwen3": _THINK,
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "minimax_m2"), _THINK),
    "mistral": ReasoningFormat(marker="[/THINK]", opening="[THINK]", closing="[/THINK]"),
    "gemma4": ReasoningFormat(
        marker="<channel|>", opening="<|channel>thought", closing="<channel|>"
    ),
    "seed_oss": ReasoningFormat(
        marker="</seed:think>", opening="<seed:think>", closing="</seed:think>"
    ),
    "openai_gptoss": ReasoningFormat(
        marker=_HARMONY.header(_HARMONY.thinking),
        opening=_HARMONY.header(_HARMONY.thinking),
        closing=_HARMONY.end + _HARMONY.start,
        answer_opening=_HARMONY.header("final"),
        channels=_HARMONY,
    ),
}


def reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    """By name, or else the first whose marker the template holds."""
    if name != "auto":
        return REASONING_FORMATS.get(name)
    return next((form for form in REASONING_FORMATS.values() if form.marker in template), None)
