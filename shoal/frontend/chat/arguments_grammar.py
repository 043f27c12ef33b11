"""The grammar of one tool's arguments, from its schema, in each format's syntax."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shoal.errors import RequestError
from shoal.frontend.chat.markup import BareKeyArguments, TaggedArguments, ToolCallFormat
from shoal.frontend.chat.schema_types import Schema, branches, properties_of
from shoal.frontend.chat.tools import INPUT, Tool
from shoal.frontend.grammar.compiler import json_rule, literal
from shoal.frontend.grammar.custom_input import input_rules
from shoal.frontend.grammar.json_schema import FORMAT_PATTERNS
from shoal.frontend.grammar.lark_text import ANY_TEXT, Speller, text_without

Definition = Callable[[str, Any], str]  # from a rule's name and a schema, to lines of Lark

_ANY_KEY = r"/[\w.$@-]{1,128}/"
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
# Outside JSON, no grammar holds a value to these.
_UNENFORCED = {"not", "if", "uniqueItems", "contains", "prefixItems", "patternProperties"}
_UNENFORCED |= {"propertyNames", "minProperties", "maxProperties", "dependentRequired"}


def arguments_rules(
    rule: str, form: ToolCallFormat, spell: Speller, tool: Tool, schema: Schema
) -> Iterator[str]:
    """Lines that define `rule`. They come one at a time, so that a size limit can stop them."""
    as_json = json_rule(schema, "tools")  # which also checks its size
    if isinstance(syntax := form.arguments, TaggedArguments):
        yield from _TaggedGrammar(rule, syntax, spell, tool, schema).lines()
    elif isinstance(syntax, BareKeyArguments):
        yield from _BareKeyGrammar(rule, syntax, spell, tool, schema).lines()
    elif tool.input_grammar:
        own = input_rules(tool.input_grammar, f"{rule}_input", is_in_json=True)
        head, tail = (literal(part) for part in json.dumps({INPUT: "|"}).split("|"))
        yield f"{own.lines}\n{rule}: {head} {own.start} {tail}"
    else:
        yield f"{rule}: {as_json}"


class _RawStringGrammar:
    """Writes the rules for a syntax whose strings aren't escaped, and so end at a tag."""

    def __init__(self, rule: str, spell: Speller, tool: Tool, root: Schema) -> None:
        self._prefix, self._spell, self._tool, self._root = rule, spell, tool, root
        self._names: dict[tuple[Definition, str], str] = {}
        self._pending = deque[tuple[Definition, str, Any]]([(self._arguments, rule, root)])

    def lines(self) -> Iterator[str]:
        while self._pending:
            define, rule, schema = self._pending.popleft()
            yield define(rule, schema)

    def _arguments(self, rule: str, schema: Schema) -> str:
        raise NotImplementedError

    def _rule(self, define: Definition, schema: object) -> str:
        """The name of a rule, which is defined later and only once: a schema may be recursive."""
        key = (define, json.dumps(schema))
        if key not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((define, self._names[key], schema))
        return self._names[key]

    def _branches(self, schema: object) -> list[Schema]:
        found = branches(schema, self._root)
        if not found:
            raise RequestError("tools", f"a part of {self._tool.name}'s schema allows no value")
        return found

    def _check_enforced(self, branch: Schema) -> None:
        if self._tool.strict and (keywords := sorted(_UNENFORCED & branch.keys())):
            raise RequestError("tools", f"this model's calls can't be held to {keywords[0]!r}")

    def _json(self, rule: str, branch: Schema) -> str:
        schema = branch
        if '"$ref"' in json.dumps(branch):
            moved = json.dumps([branch, self._root]).replace('"$ref": "#', '"$ref": "#/$defs/root')
            schema, root = json.loads(moved)
            schema = {**schema, "$defs": {"root": root}}
        return f"{rule}: {json_rule(schema, 'tools')}"

    def _raw_string(self, rule: str, branch: Schema, tag: str, padding: str = "") -> str:
        """A string, with the padding and the tag that end it."""
        limits = list(_string_limits(branch))
        lines, free = "", text_without([tag])
        if grammar := self._tool.input_grammar:
            own = input_rules(grammar, f"{rule}_input", is_in_json=False)
            if not own.is_terminal:
                return f"{own.lines}\n{rule}: {own.start} {self._spell(padding + tag)}"
            lines, limits = f"{own.lines}\n", [own.start]
        ending = padding + tag if limits else tag  # free text may hold the padding, or lack it
        return lines + self._spell.up_to(rule, " & ".join([*limits, free]), ending)


class _TaggedGrammar(_RawStringGrammar):
    """Writes the rules for arguments in tags. They come in the schema's order."""

    def __init__(
        self, rule: str, syntax: TaggedArguments, spell: Speller, tool: Tool, root: Schema
    ) -> None:
        super().__init__(rule, spell, tool, root)
        self._syntax = syntax

    def _arguments(self, rule: str, schema: Schema) -> str:
        return f"{rule}: {' | '.join(map(self._object, self._branches(schema)))}"

    def _object(self, branch: Schema) -> str:
        self._check_enforced(branch)
        before = self._spell(self._syntax.before)
        listed = [
            f"({before} {key} {self._rule(self._value, schema)}){repeat}"
            for key, schema, repeat in _members(branch, properties_of(branch))
        ]
        return " ".join(listed) or '""'

    def _value(self, rule: str, schema: object) -> str:
        """From the end of a key to the end of its argument."""
        syntax, spell, options = self._syntax, self._spell, self._branches(schema)
        if syntax.between_json:
            options = [b for o in options for b in self._branches({**_ANY_VALUE, **o})]
        elif any(_is_any_text(option) for option in options):  # which also spells the others
            options = [{"type": "string"}]
        ending, ways = syntax.after.removeprefix(syntax.closing_tag), []
        for option in options:
            if option.get("type", "string") == "string":
                between, value = syntax.between, self._rule(self._string, option)
            else:
                between = syntax.between_json or syntax.between
                value = f"{self._rule(self._json, option)} {spell(syntax.padding)}"
                value += f" {spell(syntax.closing_tag)}"
            ways.append(f"{spell(between + syntax.padding)} {value}")
        return f"{rule}: ({' | '.join(ways)}) {spell(ending)}"

    def _string(self, rule: str, branch: Schema) -> str:
        return self._raw_string(rule, branch, self._syntax.closing_tag, self._syntax.padding)


class _BareKeyGrammar(_RawStringGrammar):
    """Writes the rules for JSON with sorted, bare keys and raw strings."""

    def __init__(
        self, rule: str, syntax: BareKeyArguments, spell: Speller, tool: Tool, root: Schema
    ) -> None:
        super().__init__(rule, spell, tool, root)
        self._syntax = syntax

    def _arguments(self, rule: str, schema: object) -> str:
        typed = (b for o in self._branches(schema) for b in self._branches({**_ANY_VALUE, **o}))
        return f"{rule}: {' | '.join(map(self._value, typed))}"

    def _value(self, branch: Schema) -> str:
        self._check_enforced(branch)
        if "enum" in branch:
            return " | ".join(self._spell(self._syntax.write(each)) for each in branch["enum"])
        if branch["type"] == "string":
            return f"{self._spell(self._syntax.quote)} {self._rule(self._string, branch)}"
        define = {"object": self._object, "array": self._array}.get(branch["type"], self._json)
        return self._rule(define, branch)

    def _string(self, rule: str, branch: Schema) -> str:
        return self._raw_string(rule, branch, self._syntax.quote)

    def _array(self, rule: str, branch: Schema) -> str:
        item = self._rule(self._arguments, branch.get("items", True))
        least, most = _count(branch, "minItems") or 0, _count(branch, "maxItems")
        if most == 0:
            return f'{rule}: "[" "]"'
        repeat = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}" if most != 1 else None
        more = f'("," {item}){repeat}' if repeat else ""
        return f'{rule}: "[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, rule: str, branch: Schema) -> str:
        """Rule N_i is the members from the i-th on, and N_i_on the same after some member."""
        members = list(_members(branch, sorted(properties_of(branch))))
        lines = [f'{rule}: "{{" {rule}_0 "}}"']
        for index, (key, schema, repeat) in enumerate(members):
            member = f'{key} ":" {self._rule(self._arguments, schema)}'
            here, after = f"{rule}_{index}", f"{rule}_{index + 1}"
            first = f"{member} {here if repeat == '*' else after}_on"
            lines.append(f"{here}: {first}{f' | {after}' if repeat else ''}")
            lines.append(f'{here}_on: ("," {member}){repeat} {after}_on')
        last = f"{rule}_{len(members)}"
        return "\n".join([*lines, f'{last}: ""', f'{last}_on: ""'])


def _members(branch: Schema, order: Iterable[str]) -> Iterator[tuple[str, object, str]]:
    """Each key in Lark, its schema, and how it repeats. Only an object with no keys takes any."""
    properties, others = properties_of(branch), branch.get("additionalProperties", True)
    required = branch.get("required")
    needed = dict.fromkeys(map(str, required) if isinstance(required, list) else ())
    for key in (keys := dict.fromkeys([*order, *needed])):
        if (schema := properties.get(key, others)) is not False or key in needed:
            yield literal(key), schema, "" if key in needed else "?"
    if not keys and others is not False:
        yield _ANY_KEY, others, "*"


def _is_any_text(branch: Schema) -> bool:
    return branch.get("type", "string") == "string" and not list(_string_limits(branch))


def _string_limits(branch: Schema) -> Iterator[str]:
    """Terminals, all of which a string must match."""
    from llguidance import regex_to_lark

    if "enum" in branch:
        yield f"({' | '.join(map(literal, branch['enum']))})"
    least, most = _count(branch, "minLength"), _count(branch, "maxLength")
    if least or most is not None:
        yield f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"
    for pattern in (branch.get("pattern"), *FORMAT_PATTERNS.get(str(branch.get("format")), ())):
        if pattern and isinstance(pattern, str):  # it matches anywhere, unless it is anchored
            bare = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
            start = "" if pattern.startswith("^") else ANY_TEXT
            end = "" if re.search(r"(?<!\\)\$$", pattern) else ANY_TEXT
            yield f"({start} /(?:{regex_to_lark(bare, 'dw')})/ {end})"


def _count(branch: Schema, keyword: str) -> int | None:
    return count if type(count := branch.get(keyword)) is int and count >= 0 else None
