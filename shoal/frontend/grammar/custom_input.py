"""A custom tool's own grammar, rewritten to stand within the grammar of a call.

Most formats put the input in a JSON string. There the grammar must match it as it is escaped.
"""

import ast
import graphlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel, Field
from pydantic_core import SchemaError, SchemaValidator, core_schema

from shoal.errors import RequestError
from shoal.frontend.grammar.compiler import literal
from shoal.frontend.sampling_params import MAX_REGEX_LENGTH

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING}i?)"
    r"|(?P<comment>(?://|#)[^\n]*|->\s*\w+)|(?P<regex>/(?:\\.|[^/\\\n])+/[ims]*)"
    r"|(?P<head>^[ \t]*[?!]?[A-Za-z_][\w-]*(?:\.\d+)?[ \t]*:)|(?P<name>[A-Za-z_][\w-]*)"
    r"|(?P<ignore>%ignore)|(?P<other>\{\d*,?\d*\}|\.\.|[\d\s()\[\]|*+?~])|(?P<unknown>\S+)",
    re.MULTILINE,
)
_IMPORT = re.compile(r"^[ \t]*%import[ \t]+common[ \t]*(?:\.(\w+)|\(([\w, ]+)\))", re.MULTILINE)
_ALIAS = re.compile(r"^([ \t]*%import[ \t]+common\.(\w+))[ \t]*->[ \t]*(\w+)", re.MULTILINE)
# Those of Lark's common terminals that match a character which JSON escapes.
_COMMON = {
    "LF": r"/\n/",
    "CR": r"/\r/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\]|\\.)*"/',
}
# One piece of a regex: what matches no character itself, or else what matches one.
_PIECE = re.compile(
    r"(?P<syntax>\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{\d*,?\d*\}|[()|*+?^$])"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\\[pPxuU]\{[^}]*\}|\\x..|\\u....|\\[pP].|\\.|.",
    re.DOTALL,
)
_ESCAPED = '"\\\n\r\t'  # the other control characters are left out


class InputGrammar(BaseModel):
    """The grammar that a custom tool's input must match."""

    syntax: Literal["lark", "regex"]
    definition: str = Field(min_length=1, max_length=MAX_REGEX_LENGTH)


@dataclass(frozen=True)
class InputRules:
    """Lines of Lark, and the name that they define."""

    lines: str
    start: str
    is_terminal: bool  # if so, it can be followed by text that it would also match


def input_rules(grammar: InputGrammar, prefix: str, *, is_in_json: bool) -> InputRules:
    """Every name that is defined begins with `prefix`."""
    source = grammar.definition
    if grammar.syntax == "regex":
        from llguidance import regex_to_lark

        bare = re.sub(r"^(\^|\\A)|(?<!\\)(\$|\\[zZ])$", "", source)
        source = f"start: /{regex_to_lark(bare, 'dw')}/"
    source = _ALIAS.sub(r"\1\n\3: \2", source)
    imported = re.findall(r"\w+", " ".join(map("".join, _IMPORT.findall(source))))
    own = "".join(f"\n{name}: {_COMMON[name]}" for name in imported if name in _COMMON)
    if "WS" in imported:  # the lexer never backs up, so a run would claim the backslash after it
        source = re.sub(r"%ignore[ \t]+WS[ \t]*$", r"%ignore /\\s/", source, flags=re.MULTILINE)
    tokens = list(_tokens(_IMPORT.sub("", source) + own, is_in_json))
    is_terminal = _is_regular(tokens)
    numbers: dict[str, int] = {}

    def renamed(name: str) -> str:
        new = f"{prefix}_{numbers.setdefault(name, len(numbers))}"
        return new.upper() if is_terminal or name.isupper() else new

    forms = {"head": "{}:", "name": "{}"}
    text = "".join(forms[k].format(renamed(t)) if k in forms else t for k, t in tokens)
    for name in (name for name in imported if name not in _COMMON):
        text += f"\n%import common.{name} -> {renamed(name)}"
    defined = {name for kind, name in tokens if kind == "head"} | set(imported)
    if undefined := sorted({"start", *numbers} - defined):
        raise RequestError("tools", f"a custom tool's grammar doesn't define {undefined[0][:40]}")
    if is_terminal:
        return InputRules(text, renamed("start"), is_terminal)
    nested = f"{prefix}: %lark {{\nstart: {renamed('start')}\n{text}\n}}"
    return InputRules(nested, prefix, is_terminal)


def _tokens(source: str, is_in_json: bool) -> Iterator[tuple[str, str]]:
    for match in _TOKEN.finditer(source):
        kind, text = str(match.lastgroup), match[0]
        if kind == "unknown":
            raise RequestError("tools", f"a custom tool's grammar can't have {text[:40]!r}")
        if kind == "head":
            text = re.findall(r"[\w-]+", text)[0]
        elif is_in_json and kind in ("range", "string", "regex"):
            text = _in_json(kind, text)
        if kind != "comment":
            yield kind, text


def _is_regular(tokens: list[tuple[str, str]]) -> bool:
    """Whether no rule uses itself and nothing is ignored, so that all can be one terminal."""
    uses, rule = graphlib.TopologicalSorter[str](), ""
    for kind, text in tokens:
        rule = text if kind == "head" else rule
        if kind == "name":
            uses.add(rule, text)
    with suppress(graphlib.CycleError):
        uses.prepare()
        return all(kind != "ignore" for kind, _ in tokens)
    return False


def _in_json(kind: str, text: str) -> str:
    """The Lark for a string, a range or a regex, as a JSON string spells its matches."""
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        is_dotall = "s" in flags or "(?s" in pattern
        rewritten = _PIECE.sub(lambda p: p["syntax"] or _character(p[0], is_dotall), pattern)
        return f"/{rewritten}/{flags}"
    try:
        strings = [str(ast.literal_eval(each)) for each in re.findall(_STRING, text)]
        if kind == "range":
            return _in_json("regex", "/[{}-{}]/".format(*(rf"\u{ord(s):04x}" for s in strings)))
    except (SyntaxError, ValueError, TypeError):
        raise RequestError("tools", f"a custom tool's grammar can't have {text[:40]!r}") from None
    return literal(json.dumps(strings[0], ensure_ascii=False)[1:-1]) + "i" * text.endswith("i")


@lru_cache(1024)
def _character(piece: str, is_dotall: bool) -> str:
    """From a piece of a regex that matches one character."""
    if piece == ".":
        piece = r"[\s\S]" if is_dotall else r"[^\n]"
    if piece.isalnum():
        return piece
    try:  # pydantic's regexes are Rust's, as llguidance's are
        pattern = SchemaValidator(core_schema.str_schema(pattern=piece))
    except SchemaError:
        raise RequestError("tools", f"a custom tool's regex can't have {piece[:40]!r}") from None
    escapes = filter(pattern.isinstance_python, _ESCAPED)
    plain = rf'[{re.escape(piece) if len(piece) == 1 else piece}&&[^"\\\x00-\x1f]]'
    return f"(?:{'|'.join([plain, *(re.escape(json.dumps(c)[1:-1]) for c in escapes)])})"
