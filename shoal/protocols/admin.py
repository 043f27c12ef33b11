"""The bodies of the routes that `enable_admin` opens."""

from pathlib import PurePosixPath
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from shoal.config import MOST_LORA_NAME, Seconds
from shoal.errors import RequestError
from shoal.frontend.sampling_params import validate
from shoal.protocols.fields import Json

_MOST_PATH_BYTES = 4096


class _AdminBody(BaseModel):
    """A misspelt key is refused, since it would change what every client gets."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None


class UpdateWeightsBody(_AdminBody):
    """One call to `/update_weights`."""

    path: str
    drain_timeout: Seconds | None = None


class UnloadLoraBody(_AdminBody):
    """One call to `/v1/unload_lora_adapter`."""

    lora_name: Annotated[str, Field(min_length=1, max_length=MOST_LORA_NAME)]
    lora_int_id: int | None = None  # vLLM's, which has no meaning here


class LoadLoraBody(UnloadLoraBody):
    """One call to `/v1/load_lora_adapter`."""

    lora_path: str
    load_inplace: bool = False


def read_update_weights(fields: Json) -> UpdateWeightsBody:
    body = validate(UpdateWeightsBody, fields)
    _check_path("path", body.path)
    return body


def read_load_lora(fields: Json) -> LoadLoraBody:
    body = validate(LoadLoraBody, fields)
    if not body.lora_name.isprintable():
        raise RequestError("lora_name", "must be printable")
    _check_path("lora_path", body.lora_path)
    return body


def _check_path(field: str, path: str) -> None:
    is_path = path.isprintable() and len(path.encode()) < _MOST_PATH_BYTES
    if not is_path or not PurePosixPath(path).is_absolute():
        raise RequestError(field, "must be a folder's absolute path, on the replicas' hosts")
