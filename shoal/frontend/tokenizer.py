"""Text to token ids, and token ids to bytes."""

import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

from shoal.errors import RequestError, ShoalError, first_line
from shoal.frontend.built_in_templates import built_in_template
from shoal.models.files import read_json

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_ENCODERS = ("bert", "roberta", "xlm-roberta")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<.*>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the rest from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Piece(NamedTuple):
    """A part of an input: a special token, or all the tokens of one of its texts."""

    text: int | None  # which, if it is one
    token: int
    token_type: int


class Tokenizer:
    """A model's tokenizer and chat templates.

    Where the model has a `tokenizer.json`, that decides how text is split. transformers rebuilds
    many tokenizers from their class instead, and loses rules such as SmolLM2's for digits.
    An encoder's is the exception: its vectors must match those of sentence-transformers.
    """

    def __init__(self, inner: Any, file: Path | None = None, *, as_rebuilt: bool = False) -> None:
        """`inner` is transformers' tokenizer, and `file` the model's `tokenizer.json`."""
        self._inner = inner
        if as_rebuilt and hasattr(inner, "backend_tokenizer"):
            self._from_file = _as_for_inference(inner.backend_tokenizer)
        else:
            self._from_file = _read_file(file, inner) if file else None
        vocabulary: dict[str, int] = (self._from_file or inner).get_vocab()
        added = inner.added_tokens_decoder
        self._bos: list[int] = []  # if only tokenizer_config.json asks for it
        if self._from_file:
            added = self._from_file.get_added_tokens_decoder()
            if not self._from_file.encode("").ids and inner.encode("") == [inner.bos_token_id]:
                self._bos = [inner.bos_token_id]
        self._added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        # One written in Python has no back end. Those are of SentencePiece's kind, or GPT-2's.
        self._backend = self._from_file or getattr(inner, "backend_tokenizer", None)
        self._byte_level = (
            "ByteLevel" in repr(self._backend.decoder)
            if self._backend
            else hasattr(inner, "byte_decoder")
        )
        self._bytes: dict[int, bytes] = {}
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))  # in characters
        self.special_ids = frozenset(
            token
            for entries in (added, inner.added_tokens_decoder)
            for token, entry in entries.items()
            if entry.special and token < self.size
        )
        self.eos_id: int | None = inner.eos_token_id
        self.named_tokens: dict[str, str] = inner.special_tokens_map  # such as eos_token
        # Tokens such as <think>, which a grammar names by id, whether or not they are special.
        self.tags = {
            text: token
            for token, text in self._added.items()
            if token in self.special_ids or (_TAG.fullmatch(text) and not _BYTE_TOKEN.match(text))
        }

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool = False) -> Self | None:
        """None if the folder has no tokenizer."""
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        has_code = "auto_map" in settings
        if not has_code and not any((folder / name).exists() for name in _FILES):
            return None
        if has_code and not trust_remote_code:
            raise ShoalError(
                f"the tokenizer in {folder} is code: read it, then pass --trust-remote-code"
            )
        file = folder / "tokenizer.json"
        model_type = read_json(folder / "config.json", optional=True).get("model_type")
        is_encoder = model_type in _ENCODERS
        try:
            names_its_tokens = settings.get("eos_token") and "bos_token" in settings
            if file.exists() and names_its_tokens and not (has_code or is_encoder):
                inner = _load_from_files(folder)
            else:
                inner = _load_by_class(folder, has_code)
            # Since version 5, transformers drops this flag, which is all that gives DeepSeek a BOS.
            if settings.get("add_bos_token") and "Llama" in str(settings.get("tokenizer_class")):
                inner.add_bos_token = True
            if not inner.chat_template:  # where older multimodal models keep it
                legacy = read_json(folder / "chat_template.json", optional=True)
                inner.chat_template = legacy.get("chat_template") or built_in_template(model_type)
            return cls(inner, file if file.exists() else None, as_rebuilt=is_encoder)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ShoalError(f"can't load the tokenizer in {folder}: {first_line(error)}") from None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not self._from_file:
            options = {"add_special_tokens": add_special_tokens, "verbose": False}
            return list(self._inner.encode(text, **options))
        # The batch methods release the GIL, so that other threads run meanwhile.
        [encoding] = self._from_file.encode_batch_fast([text], False, add_special_tokens)
        return [*(self._bos if add_special_tokens else ()), *encoding.ids]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens."""
        if not self._from_file:
            return [self.encode(text, add_special_tokens=False) for text in texts]
        return [each.ids for each in self._from_file.encode_batch_fast(texts, False, False)]

    def layout(self, texts: int) -> list[Piece]:
        """How it joins one text, or two, with its special tokens."""
        if not self._backend:
            raise RequestError(
                "input", "this model's tokenizer is code, so it takes token ids only"
            )
        sample = self._backend.encode(*["a"] * texts)
        pieces = [Piece(None, token, 0) for token in self._bos]
        for text, token, kind in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            if text is None or not pieces or pieces[-1].text != text:
                pieces.append(Piece(text, token, kind))
        return pieces

    def decode(self, tokens: Sequence[int]) -> str:
        """The tokens as a text of their own, whereas `token_bytes` continues a text."""
        known = [token for token in tokens if token < self.size]
        if self._from_file:
            return str(self._from_file.decode_batch([known], skip_special_tokens=False)[0])
        return str(self._inner.decode(known, clean_up_tokenization_spaces=False))

    def chat_template(self, *, with_tools: bool = False) -> str | None:
        """The template's source. A few models keep a second one for tools."""
        template: str | dict[str, str] | None = self._inner.chat_template
        if isinstance(template, dict):
            return (with_tools and template.get("tool_use")) or template.get("default")
        return template

    def render_chat(
        self, template: str, messages: Sequence[Mapping[str, Any]], **variables: Any
    ) -> str:
        """Runs a template in Jinja's sandbox. A template is a program, and may raise anything."""
        text: str = self._inner.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, **variables
        )
        return text

    def is_template_variable(self, name: str) -> bool:
        """False for a name that would change how a template is run, instead of being given it."""
        taken = inspect.signature(self._inner.apply_chat_template).parameters.keys()
        return name == "documents" or name not in taken | {"self", "messages", "conversations"}

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        if token in self._added and not _BYTE_TOKEN.fullmatch(self._added[token]):
            return self._added[token].encode()
        look_up = self._backend.id_to_token if self._backend else self._inner.convert_ids_to_tokens
        piece: str = (look_up(token) if token < self.size else "") or ""
        if self._byte_level:
            in_alphabet = all(character in _BYTE_OF for character in piece)
            return bytes(map(_BYTE_OF.__getitem__, piece)) if in_alphabet else piece.encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        if not self._backend:
            return piece.replace("\u2581", " ").encode()
        # Decoders strip the space from a text's first token, so decode this one as the second.
        decoder = self._backend.decoder
        return (decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()


def _load_from_files(folder: Path) -> Any:
    """For files that leave nothing to a class's defaults. Finding the class would import torch."""
    from transformers import PreTrainedTokenizerFast  # slow, which token-id users are spared

    return PreTrainedTokenizerFast.from_pretrained(folder)


def _load_by_class(folder: Path, has_code: bool) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # a family that transformers lacks. Its model code is never run
        config = PreTrainedConfig()
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=has_code)


def _read_file(file: Path, inner: Any) -> Any:
    backend = _as_for_inference(tokenizers.Tokenizer.from_file(str(file)))
    # Some models list their newest added tokens only in tokenizer_config.json.
    for token, entry in sorted(inner.added_tokens_decoder.items()):
        if token == backend.get_vocab_size():
            backend.add_tokens([entry])
    return backend


def _as_for_inference(backend: Any) -> Any:
    backend.no_truncation()  # some files keep the settings of their training
    backend.no_padding()
    return backend
