"""From a GGUF model's vocabulary to the tokenizer's files that it was converted from."""

import json
import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from shoal.errors import first_line
from shoal.models.files import TEMPLATES_FOLDER
from shoal.models.keys import Keys


class _Splitting(NamedTuple):
    """How a byte-level BPE cuts text before it merges. GGUF has only a name for it."""

    patterns: tuple[str, ...]
    is_nfc: bool = False
    prefers_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False


_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    numbers, signs = rf"\p{{N}}{{1,{digits}}}", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_SUFFIX}|{_LEAD}[{letters}]+|{numbers}|{signs}|{_SPACES}",)


def _by_case(digits: int, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _Splitting(_by_word(3), prefers_whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_by_word(3))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_by_word(1), is_nfc=True)),
    "qwen35": _Splitting(_by_word(1, r"\p{L}\p{M}"), is_nfc=True),
    "gpt-4o": _Splitting(_by_case(3, f"{_SUFFIX}?"), prefers_whole_words=True),
    "tekken": _Splitting(_by_case(1), prefers_whole_words=True, adds_bos=True),
}
# A file has one id for the end of a text, so llama.cpp knows the others by name.
_END_TOKENS = {
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(?:\.(\w+))?")
_SPACE = "\u2581"  # as SentencePiece writes it


class Vocabulary:
    """A model's tokens. A file may have none, and then takes prompts only as ids."""

    def __init__(self, metadata: Keys) -> None:
        self._metadata = metadata
        kinds = ("gpt2", "llama", "gemma4", "none", "no_vocab")
        self._kind = metadata.choose("tokenizer.ggml.model", kinds, "none")
        self._tokens: list[str] = self._read("tokens", list[str]) if self._kind in kinds[:3] else []
        self._types = self._by_token("token_type", int, TokenType.NORMAL)

    @property
    def end_ids(self) -> list[int]:
        named = (self._id(name) for name in ("eos", "eot", "eom"))
        known = (token for token, text in self._of_types(*_ADDED) if text in _END_TOKENS)
        return sorted({token for token in (*named, *known) if token is not None})

    def files(self) -> dict[str, str]:
        """Each one's text, by its name."""
        if not self._tokens:
            return {}
        ids = {f"{ours}_token": self._id(its) for ours, its in _NAMED_TOKENS.items()}
        settings = {name: None if at is None else self._tokens[at] for name, at in ids.items()}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        files = {
            "tokenizer.json": self._tokenizer().to_str(),
            "tokenizer_config.json": json.dumps(settings),
        }
        for key in filter(None, map(_TEMPLATE_KEY.fullmatch, self._metadata.raw)):
            name = f"{TEMPLATES_FOLDER}/{key[1]}.jinja" if key[1] else "chat_template.jinja"
            files[name] = self._metadata.read(key[0], str)
        return files

    def _tokenizer(self) -> Tokenizer:
        if self._kind == "gpt2":
            splitting = _SPLITTINGS[self._metadata.choose("tokenizer.ggml.pre", tuple(_SPLITTINGS))]
            tokenizer, adds_bos = self._byte_level(splitting), splitting.adds_bos
        else:
            tokenizer, adds_bos = self._sentence_piece(), True
        tokenizer.add_tokens(
            [
                AddedToken(
                    text, normalized=False, special=self._types[token] != TokenType.USER_DEFINED
                )
                for token, text in self._of_types(*_ADDED)
            ]
        )
        bos = self._id("bos") if self._read("add_bos_token", bool, adds_bos) else None
        eos = self._id("eos") if self._read("add_eos_token", bool, False) else None
        around = {name: token for name, token in (("bos", bos), ("eos", eos)) if token is not None}
        if around:
            single = [name for name in ("bos", "$A", "eos") if name in around or name == "$A"]
            special = [
                {"id": n, "ids": [t], "tokens": [self._tokens[t]]} for n, t in around.items()
            ]
            tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
        return tokenizer

    def _byte_level(self, splitting: _Splitting) -> Tokenizer:
        tokenizer = self._bpe(self._listed_merges(), ignore_merges=splitting.prefers_whole_words)
        if splitting.is_nfc:
            tokenizer.normalizer = normalizers.NFC()
        cuts = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = splitters.Sequence([*cuts, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentence_piece(self) -> Tokenizer:
        merges = self._listed_merges() if self._kind == "gemma4" else self._merges_by_score()
        unknown = next((text for _, text in self._of_types(TokenType.UNKNOWN)), None)
        tokenizer = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        prefixes = int(self._read("add_space_prefix", bool, self._kind == "llama"))
        if prefixes and (scheme := self._mistrals_prepend_scheme()):
            tokenizer.pre_tokenizer = splitters.Metaspace(_SPACE, scheme, split=False)
        else:  # a normaliser takes each text between two special tokens on its own
            before = [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
            tokenizer.normalizer = normalizers.Sequence(before)
        after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(after + [decoders.Strip(" ", 1, 0)] * prefixes)
        return tokenizer

    def _mistrals_prepend_scheme(self) -> str | None:
        """For models whose templates write a space after special tokens. GGUF has no key for that.

        Those of Mistral's first vocabulary begin a turn with a space, and later ones have [INST].
        """
        template = self._metadata.read("tokenizer.chat_template", str, "")
        if "[INST]" in self._tokens:  # its early templates write none before an answer
            return "always" if " [/INST]" in template else "first"
        return "first" if re.search(r"""['"] \[INST]""", template) else None

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
        """The converter pads a vocabulary to the embedding's size, with tokens to leave out."""
        size = max(
            (at for at, kind in enumerate(self._types) if kind != TokenType.UNUSED), default=0
        )
        ids = {self._tokens[token]: token for token in range(size, -1, -1)}
        try:
            return Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # the tokenizers library raises plain Exception
            raise self._metadata.error("tokenizer.ggml.merges", first_line(error)) from None

    def _listed_merges(self) -> list[tuple[str, str]]:
        """The converter writes a space within a part as U+0120."""
        pairs = [merge.partition(" ")[::2] for merge in self._read("merges", list[str])]
        if self._kind == "gpt2":
            return pairs
        known = set(self._tokens)

        def spelt(part: str) -> str:
            return part if part in known else part.replace("\u0120", " ")

        return [(spelt(left), spelt(right)) for left, right in pairs]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the best score."""
        scores, pieces = self._by_token("scores", float, 0), self._of_types(TokenType.NORMAL)
        known = {text for _, text in pieces}
        return [
            (text[:cut], text[cut:])
            for _, text in sorted(pieces, key=lambda piece: -scores[piece[0]])
            for cut in range(1, len(text))
            if text[:cut] in known and text[cut:] in known
        ]

    def _of_types(self, *kinds: int) -> list[tuple[int, str]]:
        return [(at, text) for at, text in enumerate(self._tokens) if self._types[at] in kinds]

    def _by_token(self, name: str, kind: Any, default: Any) -> list[Any]:
        values: list[Any] = self._read(name, list[kind], [default] * len(self._tokens))
        if self._tokens and len(values) != len(self._tokens):
            raise self._metadata.error(
                f"tokenizer.ggml.{name}", "must have an entry for each token"
            )
        return values

    def _id(self, name: str) -> int | None:
        """Some files mark an absent token by an id that is out of range."""
        token: int = self._read(f"{name}_token_id", int, -1)
        return token if 0 <= token < (len(self._tokens) or 1 << 31) else None

    def _read(self, name: str, *arguments: Any) -> Any:
        return self._metadata.read(f"tokenizer.ggml.{name}", *arguments)
