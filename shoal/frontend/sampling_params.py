"""Sampling settings as users write them."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from shoal.errors import RequestError
from shoal.frontend.bounded_json import parse_json

MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_REGEX_LENGTH = 65_536
MAX_SALT_LENGTH = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

Model = TypeVar("Model", bound=BaseModel)
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
BadWord = Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]
# Without this, pydantic would describe each of a million bad items.
FAIL_FAST = Field(fail_fast=True)


class SamplingParams(BaseModel):
    """How to generate a request's answer: its length, sampling, stops and constraints.

    The first six, when None, come from the model's `generation_config.json`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: NonNegativeInt | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None  # 0 and -1 keep all tokens
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FAIL_FAST] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[list[StopString], Field(max_length=MAX_STOPS), FAIL_FAST] = []
    stop_token_ids: Annotated[list[int], FAIL_FAST] = []
    include_stop_str_in_output: bool = False
    min_tokens: NonNegativeInt = 0
    allowed_token_ids: Annotated[list[int], Field(min_length=1), FAIL_FAST] | None = None
    bad_words: Annotated[list[BadWord], Field(max_length=MAX_BAD_WORDS), FAIL_FAST] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # by default, to a plain prompt and not to a chat
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1: as many as fit
    truncation_side: Literal["left", "right"] = "left"  # the end that is cut off
    # For each of these, None, or how many of the likeliest tokens to list at each position.
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=1 << 31)] = -1  # in a chat; -1 for none
    # At most one of these, which the whole answer must then match.
    json_schema: dict[str, Any] | None = None
    regex: Annotated[str, Field(min_length=1, max_length=MAX_REGEX_LENGTH)] | None = None
    choice: Annotated[list[str], Field(min_length=1), FAIL_FAST] | None = None

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**{key: value for key, value in settings.items() if value is not None})
        except ValidationError as error:
            raise _as_request_error(error) from None
        if len(given := self._constraints()) > 1:
            raise RequestError(given[1], f"can't be combined with {given[0]}")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be at least 1, or -1")

    @property
    def constraint(self) -> str | None:
        """The name of the setting that the answer is held to."""
        return next(iter(self._constraints()), None)

    def _constraints(self) -> list[str]:
        return [key for key in ("json_schema", "regex", "choice") if getattr(self, key) is not None]

    @field_validator("json_schema", mode="before")
    @classmethod
    def _accept_text_or_a_pydantic_model(cls, schema: object) -> object:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            return schema.model_json_schema()
        return parse_json(schema) if isinstance(schema, str) else schema

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, stop: object) -> object:
        return [stop] * bool(stop) if isinstance(stop, str) else stop


def validate(model: type[Model], fields: object) -> Model:
    """Like `model_validate`, but its first problem is raised as a `RequestError`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _as_request_error(error) from None


def _as_request_error(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False, include_url=False)[0]
    field, *within = problem["loc"] or (None,)
    where = f" (at {'.'.join(map(str, within))[:80]})" if within else ""
    reason = problem["msg"].removeprefix("Value error, ")
    return RequestError(field if isinstance(field, str) else None, reason + where)
