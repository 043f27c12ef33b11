"""A job's options, beside the engine's."""

from pathlib import Path
from typing import Annotated, Any

import pydantic_core
from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from shoal.config import EngineConfig, Hosts
from shoal.errors import ShoalError
from shoal.frontend.sampling_params import SamplingParams
from shoal.io.text_files import codec_name, read_document


class BatchConfig(EngineConfig):
    """The options of `shoal batch`."""

    exact: bool = Field(True, description="Use only kernels that no batch can affect. On here.")
    input: str = Field(min_length=1, description="A JSONL, CSV or Parquet file: a path or a URI.")
    output: str = Field(min_length=1, description="A JSONL or Parquet file, likewise.")
    replicas: Annotated[int, Field(ge=1, le=1024)] = Field(1, description="Copies of the model.")
    address: str | None = Field(
        None, description="A Ray cluster to join. By default RAY_ADDRESS, or else Shoal's own."
    )
    limit: PositiveInt | None = Field(None, description="Take only this many rows.")
    prompt_column: str | None = Field(
        None, min_length=1, description="The column to answer. By default, prompt or messages."
    )
    embed: bool = Field(False, description="Embed a table's texts. An encoder always does.")
    encoding: str | None = Field(None, description="The input's, if not UTF-8, such as cp1252.")
    overwrite: bool = Field(False, description="Replace an output, or parts, of another job.")
    retry_errors: bool = Field(False, description="Run the rows that failed again.")
    max_error_rate: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="Exit with 1 if a greater share of rows fails. By default, if all do."
    )
    stall_timeout: Annotated[float, Field(ge=2, le=86_400)] = Field(
        30, description="The seconds without progress after which a replica is given up."
    )
    allowed_media_domains: Hosts = ()

    # For the rows without their own.
    seed: int = Field(0, description="A row's seed comes from this and its id.")
    lora: str | None = Field(None, description="The adapter to use, by its name in lora_modules.")
    chat: bool = Field(False, description="Send a prompt as a user's message.")
    system: str | None = Field(None, min_length=1, description="A system prompt. Implies --chat.")
    json_schema: dict[str, Any] | None = Field(
        None, description="A JSON schema for the answers, or its file."
    )
    max_tokens: int | None = Field(None, description="The most tokens in an answer.")
    temperature: float | None = Field(None, description="0 is greedy. By default, the model's.")
    top_p: float | None = Field(None, description="Sample within this much of the probability.")
    top_k: int | None = Field(None, description="Sample among this many tokens.")
    min_p: float | None = Field(None, description="Skip tokens this much less likely than the top.")
    repetition_penalty: float | None = Field(None, description="Above 1, discourages repeats.")
    stop: list[str] | None = Field(None, description="End at this text. Repeatable.")
    truncate_prompt_tokens: int | None = Field(
        None, description="Cut a prompt to this many tokens, or with -1 to what fits."
    )
    ignore_eos: bool | None = Field(None, description="Go on to max_tokens.")

    @property
    def sampling(self) -> dict[str, Any]:
        """The keys that a request gets if it lacks them."""
        names = SamplingParams.model_fields.keys() - {"seed"}
        return self.model_dump(include=names, exclude_none=True)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_a_named_schema(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        try:
            is_inline = given.lstrip().startswith("{")
            text = given if is_inline else read_document(Path(given).expanduser())
            return pydantic_core.from_json(text, allow_inf_nan=False)
        except ShoalError as error:
            raise ValueError(error) from None
        except ValueError as error:
            raise ValueError(f"is not valid JSON: {error}") from None

    @field_validator("lora")
    @classmethod
    def _refuse_an_unknown_adapter(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and name not in info.data.get("lora_modules", {}):
            raise ValueError(f"{name!r} is not in lora_modules")
        return name

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("encoding")
    @classmethod
    def _refuse_an_unknown_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codec_name(encoding)
        except ShoalError as error:
            raise ValueError(error) from None
