"""Reads a command line as vLLM would, before Typer, which stops at the first flag that it lacks."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand

from shoal.cli.vllm_options import NAMES, SHORT_FLAGS, as_switch, flag_of
from shoal.config import canonical_name

OTHER_FLAGS = "shoal.other_flags"  # a key of the context's `meta`

# As in --name, --name=value and --name.key=value. Not a number, nor a text that has a dash first.
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.-]+))?(?:=(.*))?", re.DOTALL)
_OPTIMISATION_LEVEL = re.compile(r"-O(\d)")
_LISTS_IN_VLLM = (
    *("--api-key", "--cuda-graph-sizes", "--cudagraph-capture-sizes"),
    "--served-model-name",
)
_MAPPINGS = ("--mm-processor-kwargs",)  # given as JSON, or a key at a time
# vLLM takes several values after one of these flags. This tells one from the model's name.
REPEATED = {
    "--allowed-media-domains": re.compile(r"\w[\w-]*(\.[\w-]+)+(?<!\.gguf)(:\d+)?"),
    "--lora-modules": re.compile(r"[^-=][^=]*=.+|\{.*", re.DOTALL),
}


class EngineCommand(TyperCommand):
    """A Typer command that accepts vLLM's flags too, and sets them aside to be translated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters = self.get_params(ctx)
        arguments = [each.name for each in parameters if each.param_type_name == "argument"]
        takes_value = {
            flag: not getattr(each, "is_flag", False)
            for each in parameters
            for flag in (*each.opts, *each.secondary_opts)
        }
        line = _CommandLine(takes_value)
        line.read(deque(args))
        words = [word for word, _ in line.words]
        if (model := line.others.pop("model", None)) is not None:
            words.insert(arguments.index("model"), model)
        if len(words) > len(arguments):
            for word, flag in line.words:
                if flag in _LISTS_IN_VLLM and len(words) > len(arguments):
                    line.others[f"{flag} with several values"] = ""
                    words.remove(word)
        ctx.meta[OTHER_FLAGS] = line.others
        own = [*line.own, *line.mapping_flags()]
        return super().parse_args(ctx, [*own, *["--"] * bool(words), *words])


class _CommandLine:
    """Sorts a command line into the command's own flags, other flags, and bare words."""

    def __init__(self, takes_value: dict[str, bool]) -> None:
        self._takes_value = takes_value  # by each of the command's own flags
        self._keys: defaultdict[str, dict[str, str]] = defaultdict(dict)  # from --name.key
        self._mappings: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # likewise, of its own
        self.own: list[str] = []
        self.others: dict[str, str] = {}
        self.words: list[tuple[str, str]] = []  # each with the last flag before it

    def read(self, rest: deque[str]) -> None:
        flag = ""
        while rest:
            word = rest.popleft()
            if level := _OPTIMISATION_LEVEL.fullmatch(word):
                word = f"-O={level[1]}"
            if word == "--":
                self.words += [(each, "") for each in rest]
                return
            if match := _FLAG.fullmatch(word):
                flag = flag_of(SHORT_FLAGS.get(match[1], match[1])).replace("_", "-")
                self._read_flag(flag, match[2], match[3], rest)
            elif word.startswith("--"):
                self.own.append(word)  # for Typer to refuse
            else:
                self.words.append((word, flag))

    def mapping_flags(self) -> Iterator[str]:
        for flag, mapping in self._mappings.items():
            if any(word.startswith(f"{flag}=") for word in self.own):
                raise typer.BadParameter("give it as JSON or by keys, not both", param_hint=flag)
            yield f"{flag}={json.dumps(mapping)}"

    def _read_flag(self, flag: str, key: str | None, value: str | None, rest: deque[str]) -> None:
        if flag == "--disable-prefix-caching":
            flag = "--no-enable-prefix-caching"
        if flag in self._takes_value and (not key or flag in _MAPPINGS):
            if value is None and self._takes_value[flag]:
                if not rest:
                    raise typer.BadParameter("it needs one", param_hint=flag)
                value = rest.popleft()
            if key:
                _set_key(self._mappings[flag], key, str(value))
                return
            self.own.append(flag if value is None else f"{flag}={value}")
            while rest and flag in REPEATED and REPEATED[flag].fullmatch(rest[0]):
                self.own.append(f"{flag}={rest.popleft()}")
            return
        name = canonical_name(flag.removeprefix("--")) if flag.startswith("--") else flag
        if as_switch(name):
            self.others[name] = value or "true"
            return
        values = [] if value is None else [value]
        is_list = flag in _LISTS_IN_VLLM or name not in {*NAMES, "model"}  # or may be one
        while rest and not _is_flag(rest[0]) and value is None and (is_list or not values):
            values.append(rest.popleft())
        self.others[name] = " ".join(values)
        if key:
            self._keys[name][key] = self.others[name]
            self.others[name] = json.dumps(self._keys[name])


def _set_key(mapping: dict[str, Any], key: str, text: str) -> None:
    """A dot in the key leads into a nested mapping. The text is read as JSON, if it is that."""
    name, _, rest = key.partition(".")
    if rest:
        if not isinstance(mapping.get(name), dict):
            mapping[name] = {}
        _set_key(mapping[name], rest, text)
        return
    try:
        mapping[name] = json.loads(text)
    except ValueError:
        mapping[name] = text


def _is_flag(word: str) -> bool:
    return word == "--" or bool(_FLAG.fullmatch(word))
