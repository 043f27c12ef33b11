"""The bodies of the routes that `enable_admin` opens."""

from pathlib import PurePosixPath

from pydantic import BaseModel

from shoal.config import Seconds
from shoal.errors import RequestError
from shoal.frontend.sampling_params import validate
from shoal.protocols.fields import Json

_MOST_PATH_BYTES = 4096


class UpdateWeightsBody(BaseModel):
    """One call to `/update_weights`, beside its `model`."""

    path: str
    drain_timeout: Seconds | None = None


def read_update_weights(fields: Json) -> UpdateWeightsBody:
    body = validate(UpdateWeightsBody, fields)
    is_path = body.path.isprintable() and len(body.path.encode()) < _MOST_PATH_BYTES
    if not is_path or not PurePosixPath(body.path).is_absolute():
        raise RequestError("path", "must be a folder's absolute path, on the replicas' hosts")
    return body
