"""The Responses API's tools, as the plain functions that a model knows."""

from collections.abc import Iterator
from dataclasses import dataclass

from shoal.errors import RequestError
from shoal.frontend.chat.tools import MAX_TOOLS, CustomTool, Tool, read_tool
from shoal.protocols.fields import Json

_CALLED_TYPES = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the model sees it, with the names by which the client knows it."""

    tool: Tool
    name: str
    namespace: str | None

    @property
    def is_custom(self) -> bool:
        return isinstance(self.tool, CustomTool)


def flat_name(entry: Json) -> object:
    """The name that the model knows, from a call or a choice that may have a `namespace`."""
    name, namespace = entry.get("name"), entry.get("namespace")
    is_within = isinstance(namespace, str) and namespace not in ("", _DEFAULT_NAMESPACE)
    if is_within and isinstance(name, str):
        return f"{str(namespace).removesuffix('__')}__{name}"
    return name


def declared_tools(entries: list[Json], items: list[object]) -> list[DeclaredTool]:
    """A request's own tools, and those that its items add, which replace any of the same name."""
    declared = _read(entries)
    added = {each.tool.name: each for each in _read(list(_added_entries(items)))}
    return [*(each for each in declared if each.tool.name not in added), *added.values()]


def _added_entries(items: list[object]) -> Iterator[Json]:
    for index, item in enumerate(items):
        if isinstance(item, dict) and item.get("type") == "additional_tools":
            entries = item.get("tools")
            if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
                raise RequestError("input", f"item {index} needs a list of tools")
            yield from entries


def _read(entries: list[Json]) -> list[DeclaredTool]:
    """Tools that OpenAI's servers would run are skipped."""
    declared: list[DeclaredTool] = []
    for index, entry in _flattened(entries):
        if len(declared) == MAX_TOOLS:
            raise RequestError("tools", f"there are over {MAX_TOOLS}")
        fields = entry | {"name": flat_name(entry)}
        match entry:
            case {"type": "function"}:
                tool = read_tool(Tool, fields, index)
            case {"format": {"type": "grammar"} as grammar}:
                tool = read_tool(CustomTool, fields | {"grammar": grammar}, index)
            case _:
                tool = read_tool(CustomTool, fields, index)
        declared.append(DeclaredTool(tool, entry["name"], entry["namespace"]))
    return declared


def echoed_tools(entries: list[Json]) -> list[Json]:
    return [entry for entry in entries if entry.get("type") in (*_CALLED_TYPES, "namespace")]


def chat_choice(choice: object, declared: list[DeclaredTool]) -> object:
    """A `tool_choice` in the form of chat completions."""
    match choice:
        case {"type": "allowed_tools", "tools": list(listed)} if isinstance(choice, dict):
            allowed = [name for entry in listed[:MAX_TOOLS] for name in _names(entry, declared)]
            tools = [{"function": {"name": name}} for name in dict.fromkeys(allowed)]
            return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": tools}}
        case dict():
            return {"function": {"name": flat_name(choice)}}
    return choice


def _names(entry: object, declared: list[DeclaredTool]) -> list[str]:
    match entry:
        case {"type": "namespace", "name": name}:
            return [each.tool.name for each in declared if each.namespace == name]
        case {"type": "function" | "custom"} if isinstance(entry, dict):
            return [str(flat_name(entry))]
    return []


def _flattened(entries: list[Json]) -> Iterator[tuple[int, Json]]:
    """Each function or custom tool, with its `namespace`, and the index of its entry."""
    for index, entry in enumerate(entries):
        match entry:
            case {"type": "function" | "custom"}:
                yield index, entry | {"namespace": None}
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                about = entry.get("description")  # said once, with the first of its tools
                for member in members:
                    if not isinstance(member, dict) or member.get("type") not in _CALLED_TYPES:
                        problem = "a namespace holds only functions and custom tools"
                        raise RequestError("tools", f"tool {index}: {problem}")
                    texts = filter(None, (about, member.get("description")))
                    description, about = "\n\n".join(map(str, texts)), None
                    yield index, member | {"namespace": name, "description": description}
            case {"type": "namespace"}:
                raise RequestError("tools", f"tool {index}: a namespace needs a name and tools")
