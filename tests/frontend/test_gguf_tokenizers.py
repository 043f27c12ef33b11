"""A GGUF file's vocabulary splits text as the tokenizer that it was converted from does."""

import io
from functools import partial
from itertools import chain
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers
from gguf import TokenType

from shoal import ShoalError
from shoal.frontend.input_processor import read_eos_ids
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import find_model
from tests.models.gguf_files import add_byte_level_tokenizer, write_gguf
from tests.models.test_gguf import build

PROSE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
TEXTS = [
    *PROSE.split("\n\n"),
    "I'LL pay 1234567.89€, won't I?\r\n\r\n\t  ok  ",
    "  naïve café e\u0301 你好，世界 🐟🐟 ٣٤٥ ½",  # noqa: RUF001
    "नमस्ते दुनिया, CamelCaseWord a/b//\n",
    "<|im_start|>user\nHi<|im_end|>\n",
]


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = build("llama", num_hidden_layers=1)
    return lambda add: find_model(str(write_gguf(model, tmp_path / "model.gguf", edit=add)))


def test_smollm(converted, smollm_folder):
    def add(writer):
        add_byte_level_tokenizer(writer, smollm_folder, "smollm", size=49_200)
        writer.add_string("tokenizer.chat_template.tool_use", "tools")

    folder = converted(add)
    ours, theirs = Tokenizer.load(folder), Tokenizer.load(smollm_folder)
    for text in TEXTS:
        assert (tokens := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(tokens) == theirs.decode(tokens)
    for name in ("size", "special_ids", "eos_id", "tags"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.chat_template() == theirs.chat_template()
    assert ours.chat_template(with_tools=True) == "tools"
    assert read_eos_ids(folder) == {0, 2}


def sentence_piece(has_prefix=True, controls=()):
    options = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"add_dummy_prefix": has_prefix, "allow_whitespace_only_pieces": True}
    options |= {"control_symbols": list(controls)}
    lines, proto = iter(PROSE.splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=proto, **options)
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def add_sentence_piece(writer, theirs, has_prefix=True, template=None):
    kinds = {TokenType.UNKNOWN: theirs.is_unknown, TokenType.CONTROL: theirs.is_control}
    kinds |= {TokenType.BYTE: theirs.is_byte, TokenType.NORMAL: lambda _: True}
    ids = range(len(theirs))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([theirs.id_to_piece(at) for at in ids])
    writer.add_token_scores([theirs.get_score(at) for at in ids])
    writer.add_token_types([next(k for k, fits in kinds.items() if fits(at)) for at in ids])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if not has_prefix:
        writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)


@pytest.mark.parametrize("has_prefix", [True, False], ids=["llama 2", "gemma"])
def test_sentencepiece(converted, has_prefix):
    theirs = sentence_piece(has_prefix)
    ours = Tokenizer.load(converted(lambda writer: add_sentence_piece(writer, theirs, has_prefix)))
    for text in TEXTS:
        assert (tokens := ours.encode(text)) == theirs.encode(text, add_bos=True)
        assert ours.decode(tokens[1:]) == text


@pytest.mark.parametrize(
    ("chat", "parts"),
    [
        ("<s>[INST] a [/INST] b</s>", [1, "[INST] a [/INST] b", 2]),
        ("<s> [INST] a [/INST] b</s> [INST] c", [1, "[INST] a [/INST] b", 2, "[INST] c"]),
        ("<s>[INST] a[/INST] b</s>[INST] c", [1, 3, "a", 4, "b", 2, 3, "c"]),
        ("<s>[INST] a [/INST]b</s>", [1, 3, "a ", 4, "b", 2]),
    ],
    ids=["llama 2", "mistral 0.1", "mistral 0.3", "mistral 0.3, early"],
)
def test_one_space_follows_each_special_token(converted, chat, parts):
    """These models were trained on texts that SentencePiece split one by one."""
    theirs = sentence_piece(controls=["[INST]", "[/INST]"] if 3 in parts else [])
    template = f"{{{{ bos_token + '{chat.removeprefix('<s>')}' }}}}"
    ours = Tokenizer.load(converted(partial(add_sentence_piece, theirs=theirs, template=template)))
    pieces = ([part] if isinstance(part, int) else theirs.encode(part) for part in parts)
    assert ours.encode(chat, add_special_tokens=False) == list(chain(*pieces))
    assert ours.encode("a  text") == theirs.encode("a  text", add_bos=True)


@pytest.mark.parametrize(
    ("name", "pre"),
    [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35"), ("GemmaTokenizer", None)],
)
def test_the_rules_of_transformers_own_classes(converted, tmp_path, name, pre):
    theirs = getattr(transformers, name)().train_new_from_iterator(
        TEXTS * 2, 2000, show_progress=False
    )
    theirs.save_pretrained(tmp_path / "original")

    def add(writer):
        add_byte_level_tokenizer(writer, tmp_path / "original", pre or "default")
        if not pre:
            writer.kv_data[0]["tokenizer.ggml.model"].value = "gemma4"

    ours = Tokenizer.load(converted(add))
    for text in TEXTS:
        tokens = ours.encode(text, add_special_tokens=False)
        assert tokens == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(tokens) == theirs.decode(tokens)


def test_an_unknown_way_of_splitting_is_refused(converted):
    def add(writer: gguf.GGUFWriter):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("falcon")
        writer.add_token_list(["a"])

    with pytest.raises(ShoalError, match=r"tokenizer\.ggml\.pre: 'falcon' is not supported; only"):
        converted(add)
