"""Reading a request's keys. Those that are unknown or null are ignored."""

from collections.abc import Mapping
from typing import Any

from shoal.errors import RequestError
from shoal.frontend.bounded_json import JsonLimitError, parse_json
from shoal.frontend.input_processor import Prompt
from shoal.frontend.sampling_params import SamplingParams
from shoal.protocols.limits import check_answers

Json = dict[str, Any]

# Each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "chat_template": ("",),
    "functions": ([],),
    "guided_grammar": (),
    "logprob_token_ids": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "suffix": ("",),
    "use_beam_search": (False,),
}


def read_fields(raw: bytes) -> Json:
    try:
        content = parse_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except JsonLimitError as error:
        raise RequestError(None, f"the body {error}") from None
    except ValueError as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError(None, "the body must be a JSON object")
    return without_nulls(content)


def without_nulls(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def refuse(fields: Json, harmless_values: Mapping[str, tuple[Any, ...]]) -> None:
    """Raises for unsupported keys that would change the answer, and so can't be ignored."""
    for key, harmless in harmless_values.items():
        if key in fields and fields[key] not in harmless:
            raise RequestError(key, "is not supported")


def read_priority(fields: Json) -> int:
    priority = fields.get("priority", 0)
    if type(priority) is not int or abs(priority) >= 1 << 63:
        raise RequestError("priority", "must be a whole number of up to 64 bits; lower runs first")
    return priority


def sampling_params(fields: Json, **overrides: Any) -> SamplingParams:
    refuse(fields, _UNSUPPORTED)
    settings = {key: fields[key] for key in SamplingParams.model_fields if key in fields}
    params = SamplingParams(**settings | {"logprobs": None, "prompt_logprobs": None} | overrides)
    check_answers(params, prompts=1)
    return params


def as_prompts(field: str, given: Any) -> list[Prompt]:
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    if not all(isinstance(each, str | list) for each in prompts):
        raise RequestError(field, "must be text, a list of token ids, or a list of either")
    return list(prompts)


def schema_of(form: object, field: str) -> Json | None:
    """The JSON schema that a response format asks for, in any protocol's spelling."""
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise RequestError(field, "must be of type text, json_object, or json_schema with a schema")


def thinking_variables(is_wanted: bool | None, fields: Json) -> Json:
    """The template's variables. Families spell the switch differently."""
    given: object = fields.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise RequestError("chat_template_kwargs", "must be an object")
    if not isinstance(is_wanted := fields.get("enable_thinking", is_wanted), bool | None):
        raise RequestError("enable_thinking", "must be true or false")
    if "documents" in fields:
        given = {"documents": fields["documents"]} | given
    switches = {} if is_wanted is None else {"enable_thinking": is_wanted, "thinking": is_wanted}
    return switches | given


def effort_variables(effort: str | None, fields: Json) -> Json:
    if effort is None:
        return thinking_variables(None, fields)
    return {"reasoning_effort": effort} | thinking_variables(effort != "none", fields)
