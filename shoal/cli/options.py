"""Makes flags from a config model's fields, so that each option is defined once."""

import difflib
import logging
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from shoal.cli.flags import OTHER_FLAGS, REPEATED
from shoal.cli.vllm_options import NAMES, flag_of, translate
from shoal.config import ALIASES, EngineConfig, ReplicaRange, ServeConfig
from shoal.config_file import read_config_file
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.llm import LLM

logger = logging.getLogger(__name__)

Command = Callable[..., None]
ModelArgument = Annotated[str, typer.Argument(help="A Hugging Face name, a folder or a GGUF file.")]
OptionalModelArgument = Annotated[str | None, *get_args(ModelArgument)[1:]]
ApiKey = Annotated[str | None, typer.Option(envvar="SHOAL_API_KEY", help="For --url.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_PLACEHOLDERS = {"lora_modules": "NAME=PATH"}
_CONFIG_HELP = "A YAML file of these options. Flags override it."


def with_options(config: type[EngineConfig]) -> Callable[[Command], Command]:
    """Replace a command's `options` parameter with `--config` and a flag for each field.

    The command gets a dict of the options that were given, by flag or by file, in Shoal's terms.
    """

    def decorate(command: Command) -> Command:
        # A command's own parameter, such as `seed`, takes the place of the option's flag.
        taken = {"model", *signature(command).parameters}
        fields = {name: field for name, field in config.model_fields.items() if name not in taken}

        @wraps(command)
        def run(ctx: typer.Context, config_file: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in fields}
            given = {name: value for name, value in flags.items() if value is not None}
            from_file = read_config_file(config_file, NAMES) if config_file else {}
            options = _translated(ctx, config, from_file, given, arguments.get("model"))
            command(**arguments, options=options)

        own = [p for p in signature(command).parameters.values() if p.name != "options"]
        file = _parameter("config_file", Path, typer.Option("--config", help=_CONFIG_HELP))
        flags = [_flag(name, field) for name, field in fields.items()]
        context = Parameter("ctx", file.kind, annotation=typer.Context)
        run.__signature__ = Signature([*own, context, file, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def named_model(model: str | None, options: dict[str, Any]) -> str:
    if not (name := model or options.get("model")):
        raise ShoalError("name a model, as an argument or in the --config file")
    return str(name)


def check_model_or_url(model: str | None, url: str | None, options: dict[str, Any]) -> None:
    if url and options:
        raise ShoalError(f"{next(iter(options))} is an engine option, so it has no effect on --url")
    if not url and not (model or options.get("model")):
        raise ShoalError("name a model, or give the --url of a server")


def engine_options(
    options: dict[str, Any], config: type[EngineConfig] = EngineConfig
) -> dict[str, Any]:
    """Drops the model and the server's own keys, so that a server's config file works too."""
    if "models" in options:
        raise ShoalError("the --config file lists several models, which only `shoal serve` takes")
    unused = ServeConfig.model_fields.keys() - config.model_fields.keys() | {"model"}
    return {key: value for key, value in options.items() if key not in unused}


def refuse_unused_adapters(options: dict[str, Any], lora: str | None = None) -> None:
    """Otherwise the base model's answers would be taken for an adapter's."""
    if options.get("lora_modules") and not lora:
        raise ShoalError(
            "lora_modules would have no effect: generate and chat need --lora NAME too, and eval "
            "and bench take the adapter's name as MODEL, with the --url of a server that has it"
        )


def load_llm(model: str | None, options: dict[str, Any], lora: str | None = None) -> "LLM":
    from shoal.llm import LLM

    refuse_unused_adapters(options, lora)
    return LLM(named_model(model, options), **engine_options(options))


def _translated(
    context: typer.Context,
    config: type[EngineConfig],
    from_file: dict[str, Any],
    given: dict[str, Any],
    model: str | None,
) -> dict[str, Any]:
    """Merges the flags over the file's options, and names all that is unsupported at once."""
    others = context.meta.get(OTHER_FLAGS, {})
    named = {"model": model or from_file.get("model")}  # which a tokenizer's name may repeat
    file, flags = translate(named | from_file), translate(named | given | others)
    del flags.options["model"]
    if "model" not in from_file:
        del file.options["model"]
    own = [flag for parameter in context.command.params for flag in parameter.opts]
    for name in [name for name in flags.options if flag_of(name) not in own]:
        del flags.options[name]
        close = difflib.get_close_matches(flag_of(name), own, n=1, cutoff=0.85)
        flags.unsupported.append(flag_of(name) + "".join(f" (did you mean {c}?)" for c in close))
    options = file.options | flags.options
    if unsupported := ", ".join(file.unsupported + flags.unsupported):
        rest = {key: value for key, value in options.items() if key != "models"}
        problems = config.problems(engine_options(rest, config))
        message = "; ".join([f"not supported: {unsupported}", *problems])
        if flags.unsupported:
            context.fail(message)
        raise ShoalError(message)
    for notice in dict.fromkeys(file.notices + flags.notices):
        logger.warning("%s", notice)
    return options


def _flag(name: str, field: FieldInfo) -> Parameter:
    names = [name, *(alias for alias, target in ALIASES.items() if target == name)]
    flags = [f"--{each.replace('_', '-')}" for each in names]
    kinds = {get_origin(kind) or kind for kind in (field.annotation, *get_args(field.annotation))}
    is_switch, is_repeated = bool in kinds, list in kinds or flags[0] in REPEATED
    has_no_default = field.is_required() or field.default in (None, (), {})
    option = typer.Option(
        *([f"{flags[0]}/--no-{flags[0][2:]}"] if is_switch else flags),
        help=field.description,
        metavar=None if is_switch else _PLACEHOLDERS.get(name) or _placeholder(field.annotation),
        show_default=False if has_no_default or is_switch else str(field.default),
    )
    # Values stay text, for the config model to convert: errors then read the same everywhere.
    return _parameter(name, bool if is_switch else list[str] if is_repeated else str, option)


def _placeholder(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "NAME"
    if get_origin(annotation) is tuple:
        return ",".join([_placeholder(get_args(annotation)[0])] * 2)
    if get_origin(annotation) is dict:
        return "JSON"
    if inner := get_args(annotation):
        return _placeholder(inner[0])
    return {int: "N", float: "X", ByteSize: "SIZE", ReplicaRange: "N[:N]"}.get(annotation, "TEXT")


def _parameter(name: str, kind: Any, option: Any) -> Parameter:
    annotation = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
