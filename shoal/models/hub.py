"""From a model's name to a folder on this machine."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from shoal.config import EngineConfig
from shoal.errors import ShoalError, first_line
from shoal.host import host_name
from shoal.models.files import TEMPLATES_FOLDER, WEIGHT_NAMES, weight_files
from shoal.models.gguf.folder import gguf_folder, is_gguf
from shoal.models.gguf.repository import GgufRepository, models_among
from shoal.models.loading.digests import hub_digest

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=EngineConfig)

_COMMIT = re.compile(r"[0-9a-f]{40}")
DIGEST_PREFIX = "sha256:"  # a folder has no commits, so its revision is its weights' digest

# Python files may be a tokenizer's, and run only with trust_remote_code.
_SMALL_FILE = re.compile(
    rf"[^/]+\.(json|jinja|py|model)|merges\.txt|vocab\.txt|{TEMPLATES_FOLDER}/[^/]+\.jinja"
    r"|\d+_Pooling/config\.json"
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_LISTING_SECONDS = 10
_unchecked: set[Path] = set()  # snapshots that this process uses as they are, the Hub being away


def pin_revisions(config: Config) -> Config:
    """With the model and its draft model each at one commit, for every actor that starts later."""
    cache = config.download_dir and str(Path(config.download_dir).expanduser().absolute())
    pins = {"download_dir": cache, "revision": _commit(config.model, config.revision, cache)}
    if config.draft_model:
        try:
            pins["draft_revision"] = _commit(config.draft_model, config.draft_revision, cache)
        except ShoalError as error:
            raise ShoalError(f"speculate must be 'ngram', 'mtp' or a model: {error}") from None
    return config.model_copy(update=pins)


def pin_if_reachable(config: Config) -> Config:
    """For a driver whose cluster may reach what it can't. If replicas can't either, they say."""
    try:
        return pin_revisions(config)
    except ShoalError as error:
        logger.warning("Set revision to a commit, or replicas may load different ones: %s", error)
        return config


def model_folder(config: EngineConfig, *, weights: bool = True) -> Path:
    """`find_model`, for the config's model. Dummy weights aren't downloaded."""
    return find_model(
        config.model,
        weights=weights and config.has_weights,
        revision=config.revision,
        download_dir=config.download_dir,
    )


def find_model(
    model: str,
    *,
    weights: bool = True,
    revision: str | None = None,
    download_dir: str | None = None,
) -> Path:
    """The model's folder. A name is downloaded once, and the network isn't touched again.

    A GGUF model's folder is made from its file, so that is downloaded even without `weights`.
    """
    path, cache = (
        Path(model).expanduser(),
        Path(download_dir).expanduser() if download_dir else None,
    )
    if not is_local(model) and (repository := GgufRepository.parse(model, cache)):
        with _explaining(repository.name, revision):
            path = repository.download(revision)
    if is_gguf(path):
        return gguf_folder(path)
    if path.is_dir():
        if not (path / "config.json").exists():
            for name in models_among([file.name for file in path.glob("*")]):
                raise ShoalError(
                    f"{model} has no config.json: name a GGUF file, such as {path / name}"
                )
        return path.absolute()
    if path.exists():
        hint = "pass it with --config" if path.suffix in (".yaml", ".yml") else "give its folder"
        raise ShoalError(f"{model} is a file, not a model's folder: {hint}")
    if path.is_absolute():  # on a cluster, some nodes may lack its volume
        raise ShoalError(f"the model's folder {path} is missing on {host_name()}")
    with _explaining(model, revision):
        folder = _snapshot(model, revision, cache)
        _fetch_small_files(model, folder, cache)
        if weights and not has_weights(folder):
            from shoal.models.architecture import Architecture  # it brings torch

            Architecture.read(folder)  # refuse an unsupported model before fetching gigabytes
            _fetch_weights(model, folder, cache)
        return folder


def find_adapter(path: str, download_dir: str | None = None) -> Path:
    """A LoRA adapter's folder. A Hugging Face name is downloaded once, as a model's is."""
    if is_local(path):
        if not (folder := Path(path).expanduser()).exists():
            raise ShoalError(f"the folder {path} is missing on {host_name()}")
        return folder
    cache = Path(download_dir).expanduser() if download_dir else None
    with _explaining(path, None, "adapter"):
        cached = [hub.try_to_load_from_cache(path, name, cache) for name in _ADAPTER_FILES]
        if all(isinstance(file, str) for file in cached):
            return Path(str(cached[0])).parent
        return Path(hub.snapshot_download(path, cache_dir=cache, allow_patterns=_ADAPTER_FILES))


def is_local(model: str) -> bool:
    """Whether it is a path, if perhaps only on other nodes, and not a Hugging Face name."""
    path = Path(model).expanduser()
    is_a_file = path.suffix.lower() == ".gguf" and ":" not in model
    return path.is_absolute() or path.exists() or is_a_file


def is_snapshot(folder: Path) -> bool:
    """Whether it is a commit's folder in Hugging Face's cache."""
    return folder.parent.name == "snapshots" and bool(_COMMIT.fullmatch(folder.name))


def is_as_published(folder: Path) -> bool:
    """Whether it is a commit's folder, in which no weights have been replaced."""
    return is_snapshot(folder) and all(map(hub_digest, filter(Path.exists, weight_files(folder))))


def _commit(model: str, revision: str | None, cache: str | None) -> str | None:
    if is_local(model):
        if revision and not revision.startswith(DIGEST_PREFIX):
            logger.warning("%s is a local path, so the revision %s has no effect", model, revision)
            return None
        return revision
    if _COMMIT.fullmatch(revision or ""):
        return revision
    if repository := GgufRepository.parse(model, Path(cache) if cache else None):
        with _explaining(repository.name, revision):
            return repository.commit(revision)
    with _explaining(model, revision):
        return _snapshot(model, revision, Path(cache) if cache else None).name


def _snapshot(name: str, revision: str | None, cache: Path | None) -> Path:
    """The folder of the revision's commit, which it is named for. It holds config.json at least."""
    config = hub.try_to_load_from_cache(name, "config.json", cache, revision)
    if not isinstance(config, str):
        try:
            config = hub.hf_hub_download(name, "config.json", revision=revision, cache_dir=cache)
        except errors.RemoteEntryNotFoundError:
            raise ShoalError(
                f"model {name!r} has no config.json. For GGUF, add the type, as in {name}:Q4_K_M"
            ) from None
    return Path(config).parent


def _fetch_small_files(name: str, folder: Path, cache: Path | None) -> None:
    """Another program may have cached only some. The commit's list of files tells."""
    commit, files = folder.name, None
    with suppress(errors.CachedRepoTreeNotFoundError):
        files = [f.path for f in hub.get_cached_repo_tree(name, revision=commit, cache_dir=cache)]
    if folder in _unchecked or (files and not _missing(files, folder)):
        return
    try:
        if files is None:  # unlike a download's own listing, this has a time limit
            info = hub.model_info(name, revision=commit, timeout=_LISTING_SECONDS)
            files = [each.rfilename for each in info.siblings or ()]
        wanted = list(filter(_SMALL_FILE.fullmatch, files))
        # This caches the list too.
        hub.snapshot_download(name, revision=commit, cache_dir=cache, allow_patterns=wanted)
    except Exception as error:  # the client lets its HTTP library's own errors through
        missing, cause = ", ".join(_missing(files or [], folder)), first_line(error)
        has_tokenizer = any((folder / each).exists() for each in _TOKENIZER_FILES)
        if not has_tokenizer and set(files or ()) & set(_TOKENIZER_FILES):
            raise ShoalError(
                f"the cached copy of {name} lacks {missing}, which can't be downloaded: {cause}"
            ) from None
        if missing or not has_tokenizer:
            lacked = missing or "a tokenizer"
            logger.warning("Using the cached copy of %s, which lacks %s: %s", name, lacked, cause)
        _unchecked.add(folder)


def _missing(files: list[str], folder: Path) -> list[str]:
    return [file for file in files if _SMALL_FILE.fullmatch(file) and not (folder / file).exists()]


def has_weights(folder: Path) -> bool:
    return all(file.exists() for file in weight_files(folder))


def _fetch_weights(name: str, folder: Path, cache: Path | None) -> None:
    for whole in WEIGHT_NAMES:
        index = folder / f"{whole}.index.json"
        files = [file.name for file in weight_files(folder)] if index.exists() else [whole]
        hub.snapshot_download(name, revision=folder.name, cache_dir=cache, allow_patterns=files)
        if (folder / files[0]).exists():
            return


@contextmanager
def _explaining(model: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise ShoalError(f"{kind} {model!r} is neither a folder nor a Hugging Face name") from None
    except errors.GatedRepoError:
        raise ShoalError(
            f"{kind} {model!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ShoalError(
            f"{kind} {model!r} is not a folder, nor on Hugging Face (if private, set HF_TOKEN)"
        ) from None
    except errors.RevisionNotFoundError:
        raise ShoalError(
            f"{kind} {model!r} has no branch, tag or commit {revision or 'main'!r}"
        ) from None
    except ShoalError:
        raise
    except Exception as error:  # the client lets its HTTP library's own errors through
        at = f" at the revision {revision}" if revision else ""
        raise ShoalError(
            f"{kind} {model!r} is not a folder, and can't be downloaded{at}: {first_line(error)}"
        ) from None
