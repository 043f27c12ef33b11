"""The tools that a chat request offers, and which of them the model may or must call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from shoal.errors import RequestError
from shoal.frontend.grammar.custom_input import InputGrammar
from shoal.frontend.sampling_params import validate

MAX_TOOLS = 512
INPUT = "input"  # a custom tool's only argument


class Tool(BaseModel):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def input_grammar(self) -> InputGrammar | None:
        return None

    def described(self) -> dict[str, Any]:
        """The tool in OpenAI's format, which chat templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": parameters}}


class CustomTool(Tool):
    """A tool that takes free text. The model sees a function with one string argument."""

    grammar: InputGrammar | None = None

    def model_post_init(self, _: object) -> None:
        about = "The tool's whole input, as plain text."
        if self.grammar:
            about += f" It must match this {self.grammar.syntax}:\n{self.grammar.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        self.parameters = {"type": "object", "properties": properties, "required": [INPUT]}

    @property
    def input_grammar(self) -> InputGrammar | None:
        return self.grammar


def read_tools(entries: Sequence[object]) -> list[Tool]:
    """Each is a `Tool` already, or is in the format of OpenAI's chat completions."""
    if len(entries) > MAX_TOOLS:
        raise RequestError("tools", f"there are over {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        if isinstance(entry, Mapping) and entry.get("type", "function") == "function":
            entry = read_tool(Tool, entry.get("function"), index)
        if not isinstance(entry, Tool):
            raise RequestError("tools", f"tool {index} must be of type 'function'")
        if tools.setdefault(entry.name, entry) is not entry:
            raise RequestError("tools", f"two are called {entry.name!r}")
    return list(tools.values())


def read_tool(kind: type[Tool], fields: object, index: int) -> Tool:
    try:
        return validate(kind, fields)
    except RequestError as error:
        raise RequestError("tools", f"tool {index}: {error}") from None


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`. Under `auto`, `tools` is empty unless it narrows the choice."""

    mode: Literal["auto", "none", "required"]
    tools: list[Tool] = field(default_factory=list)
    is_named: bool = False  # whether it asks for one call, to one tool

    @classmethod
    def read(cls, choice: object, offered: list[Tool]) -> Self:
        match choice:
            case None | "auto":
                return cls("auto")
            case "none" | {"allowed_tools": {"mode": "auto", "tools": []}}:
                return cls("none")
            case "required" if offered:
                return cls("required", offered)
            case "required" | {"allowed_tools": {"mode": "required", "tools": []}}:
                raise RequestError("tool_choice", "a call is required, but there are no tools")
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
                names = {_name(entry, offered) for entry in listed[:MAX_TOOLS]}
                return cls(mode, [tool for tool in offered if tool.name in names])
        name = _name(choice, offered)
        return cls("required", [tool for tool in offered if tool.name == name], is_named=True)


def _name(entry: object, offered: list[Tool]) -> str:
    match entry:
        case {"function": {"name": str(name)}}:
            if all(tool.name != name for tool in offered):
                raise RequestError("tool_choice", f"none of the tools is called {name[:128]!r}")
            return name
    problem = "must be 'auto', 'none', 'required', or name a function or the allowed tools"
    raise RequestError("tool_choice", problem)
