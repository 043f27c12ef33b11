"""From a model's name to a folder on this machine."""

import contextlib
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from shoal.errors import ShoalError, first_line
from shoal.host import host_name
from shoal.models.families import Architecture
from shoal.models.files import WEIGHT_NAMES, weight_files

# Python files may be a tokenizer's, and run only with trust_remote_code.
_SMALL_FILES = ["*.json", "*.jinja", "*.py", "merges.txt", "vocab.txt", "*.model"]


def find_model(model: str, *, weights: bool = True) -> Path:
    """The model's folder. A name is downloaded once, and the network isn't touched again."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        hint = "pass it with --config" if path.suffix in (".yaml", ".yml") else "give its folder"
        raise ShoalError(f"{model} is a file, not a model's folder: {hint}")
    if path.is_absolute():  # on a cluster, some nodes may lack its volume
        raise ShoalError(f"the model's folder {path} is missing on {host_name()}")
    try:
        return _cached(model) or _download(model, weights)
    except errors.HFValidationError:
        raise ShoalError(f"model {model!r} is neither a folder nor a Hugging Face name") from None
    except errors.GatedRepoError:
        raise ShoalError(
            f"model {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ShoalError(
            f"model {model!r} is not a folder, nor on Hugging Face (if private, set HF_TOKEN)"
        ) from None
    except ShoalError:
        raise
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise ShoalError(
            f"model {model!r} is not a folder, and can't be downloaded: {first_line(error)}"
        ) from None


def _cached(name: str) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(config, str):
        folder = Path(config).parent
        with contextlib.suppress(ShoalError):
            # Weights are fetched last, so with them here the download was whole.
            if all(file.exists() for file in weight_files(folder)):
                return folder
    return None


def _download(name: str, weights: bool) -> Path:
    folder = Path(hub.hf_hub_download(name, "config.json")).parent
    Architecture.read(folder)  # refuse an unsupported model before fetching gigabytes
    commit = folder.name
    hub.snapshot_download(name, revision=commit, allow_patterns=_SMALL_FILES, ignore_patterns="*/*")
    for whole in WEIGHT_NAMES if weights else ():
        index = folder / f"{whole}.index.json"
        files = [file.name for file in weight_files(folder)] if index.exists() else [whole]
        hub.snapshot_download(name, revision=commit, allow_patterns=files)
        if (folder / files[0]).exists():
            break
    return folder
