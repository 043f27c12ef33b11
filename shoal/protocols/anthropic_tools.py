"""The tools of Anthropic's API that a client runs, but declares by a type and with no schema."""

from shoal.protocols.fields import Json


def _described(description: str, required: list[str], **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "parameters": schema}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


_EDITING = {
    "path": _text("The file or folder."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "description": "For view: the first and last line, counted from 1. -1 is the file's end.",
    },
    "file_text": _text("For create: all that the file is to hold."),
    "old_str": _text("For str_replace: text that occurs exactly once in the file."),
    "new_str": _text("For str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line to insert after."},
    "insert_text": _text("For insert: the text."),
}
_COMMANDS = ["view", "create", "str_replace", "insert"]


def _editor(commands: list[str], **properties: Json) -> Json:
    command = {"type": "string", "enum": commands}
    return _described(
        "Views, creates and edits files.", ["command", "path"], command=command, **properties
    )


_BASH = _described(
    "Runs a command in a bash shell, which keeps its state from one call to the next.",
    [],
    command=_text("The command."),
    restart={"type": "boolean", "description": "Restart the shell, and run nothing."},
)
_OLDER_EDITING = {key: value for key, value in _EDITING.items() if key != "insert_text"}
_OLDER_EDITING["new_str"] = _text("For str_replace and insert: the new text.")
_EDITOR_WITH_UNDO = _editor([*_COMMANDS, "undo_edit"], **_OLDER_EDITING)
_MEMORY = _described(
    "Keeps notes between conversations, as files in the folder /memories.",
    ["command"],
    command={"type": "string", "enum": [*_COMMANDS, "delete", "rename"]},
    old_path=_text("For rename: the present path."),
    new_path=_text("For rename: the new path."),
    **_EDITING,
)
# By type, or else by the type without its date.
_TYPED = {
    "bash": _BASH,
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": _editor(_COMMANDS, **_OLDER_EDITING),
    "text_editor": _editor(_COMMANDS, **_EDITING),
    "memory": _MEMORY,
}


def as_function(tool: Json) -> Json | None:
    """None for a tool that Anthropic's servers would run, or that needs to see a screen."""
    if (kind := str(tool.get("type") or "custom")) == "custom":
        return tool | {"parameters": tool.get("input_schema")}
    typed = _TYPED.get(kind) or _TYPED.get(kind.rpartition("_")[0])
    return typed and tool | typed
