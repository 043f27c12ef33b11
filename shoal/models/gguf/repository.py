"""`REPO:QUANT`: one of the GGUF models in a repository on Hugging Face."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub as hub
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from shoal.errors import ShoalError
from shoal.models.gguf.folder import PART, part_names

_NAME = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The end of a file's name. Unsloth's dynamic quants, marked UD, stand beside the usual ones.
_QUANT = re.compile(r"(?:(?<![^-_./])UD-)?[^-./]+$", re.IGNORECASE)
_LISTING_SECONDS = 10


@dataclass(frozen=True)
class GgufRepository:
    """A repository, and the quantisation or the file that is wanted from it."""

    name: str
    quant: str
    cache: Path

    @classmethod
    def parse(cls, model: str, cache: Path | None) -> Self | None:
        match = _NAME.fullmatch(model)
        return cls(match[1], match[2], cache or Path(hub.constants.HF_HUB_CACHE)) if match else None

    def commit(self, revision: str | None) -> str:
        """As the cache has it, or else as the Hub does, which the cache then keeps."""
        if revision and _COMMIT.fullmatch(revision):
            return revision
        reference = self._root / "refs" / (revision := revision or "main")
        with suppress(OSError, UnicodeError):
            if _COMMIT.fullmatch(known := reference.read_text().strip()):
                return known
        commit = str(hub.model_info(self.name, revision=revision, timeout=_LISTING_SECONDS).sha)
        with suppress(OSError):  # the cache may be read-only
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)
        return commit

    def download(self, revision: str | None) -> Path:
        """The model's first part. If the cache has them all, the network isn't touched."""
        snapshot = self._root / "snapshots" / (commit := self.commit(revision))
        cached = filter(Path.is_file, snapshot.rglob("*"))
        first = self._choose([path.relative_to(snapshot).as_posix() for path in cached])
        if first and all((snapshot / name).is_file() for name in part_names(first)):
            return snapshot / first
        info = hub.model_info(self.name, revision=commit, timeout=_LISTING_SECONDS)
        files = [each.rfilename for each in info.siblings or ()]
        if not (first := self._choose(files)):
            quants = ", ".join(sorted(set(map(_quant_of, models_among(files))))) or "no GGUF model"
            raise ShoalError(f"{self.name} has no {self.quant} at commit {commit}; it has {quants}")
        if missing := [name for name in part_names(first) if name not in files]:
            raise ShoalError(f"{self.name} lacks {missing[0]}, which is a part of the model")
        for name in part_names(first):
            hub.hf_hub_download(self.name, name, revision=commit, cache_dir=self.cache)
        return snapshot / first

    @property
    def _root(self) -> Path:
        validate_repo_id(self.name)
        return self.cache / repo_folder_name(repo_id=self.name, repo_type="model")

    def _choose(self, files: list[str]) -> str | None:
        """Of a model that is there both whole and in parts, the whole one."""
        models, wanted = models_among(files), self.quant.lower()
        if self.quant in files:
            return part_names(self.quant)[0]
        found = [name for name in models if _quant_of(name).lower() == wanted]
        found = found or [name for name in models if _stem(name).lower().endswith(f"_{wanted}")]
        if len({Path(_stem(name)).name for name in found}) > 1:
            raise ShoalError(
                f"{self.name} has several models in {self.quant}: {', '.join(found)}. "
                f"Name one, as in {self.name}:{found[0]}"
            )
        return min(found, key=len, default=None)


def models_among(files: list[str]) -> list[str]:
    """Each one's first part. Projectors and MTP layers are published beside them."""
    own = (name for name in files if not re.search(r"mmproj|(^|/)mtp-", name, re.IGNORECASE))
    return sorted({part_names(name)[0] for name in own if name.lower().endswith(".gguf")})


def _stem(name: str) -> str:
    return part[1] if (part := PART.fullmatch(name)) else name[: -len(".gguf")]


def _quant_of(name: str) -> str:
    return match[0] if (match := _QUANT.search(_stem(name))) else name
