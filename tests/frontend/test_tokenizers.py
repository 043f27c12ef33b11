"""Shoal's token ids are those that the tokenizers library gives from a model's tokenizer.json."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import shoal
from shoal.frontend.tokenizer import Tokenizer
from tests.tiny import GRANITE, SMOLLM, copy_tokenizer, edit_json
from tests.tools.test_eval import DATA, needs_data

OTHERS = [
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "ibm-granite/granite-3.3-2b-instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
NAMES = [SMOLLM, GRANITE, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in OTHERS)]


@pytest.fixture(scope="module", params=NAMES)
def pair(request):
    """Ours, and the library's."""
    file = Path(huggingface_hub.hf_hub_download(request.param, "tokenizer.json"))
    for name in ("config.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(request.param, name)
    theirs = tokenizers.Tokenizer.from_file(str(file))
    theirs.no_truncation()
    theirs.no_padding()
    return Tokenizer.load(file.parent), theirs


def assert_same(pair, text):
    ours, theirs = pair
    for adds in (True, False):
        ids = theirs.encode(text, add_special_tokens=adds).ids
        assert ours.encode(text, add_special_tokens=adds) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("name", NAMES)
def test_the_files_say_all_that_the_tokenizers_class_would(name):
    folder = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).parent
    for file in ("config.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(name, file)
    ours = Tokenizer.load(folder)
    theirs = Tokenizer(AutoTokenizer.from_pretrained(folder), folder / "tokenizer.json")
    for fact in ("size", "eos_id", "special_ids", "named_tokens", "tags"):
        assert getattr(ours, fact) == getattr(theirs, fact)
    assert (ours.encode("Hi"), ours.chat_template()) == (
        theirs.encode("Hi"),
        theirs.chat_template(),
    )


def test_the_class_names_the_tokens_that_the_files_leave_out(smollm_folder, tmp_path):
    copy_tokenizer(smollm_folder, tmp_path)
    (tmp_path / "special_tokens_map.json").unlink(missing_ok=True)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer.load(tmp_path).named_tokens["eos_token"] == "<|endoftext|>"


def test_code(pair):
    for path in (Path(shoal.__file__).parent / "kernels/cpu").rglob("*.[hp]*"):
        if path.suffix in (".h", ".py"):
            assert_same(pair, path.read_text())


@needs_data
def test_wikitext(pair):
    assert_same(pair, (DATA / "wikitext-2/test.txt").read_text())


FRAGMENTS = [*"1 \n\t.[a'", "  ", "\n\n", "\r\n", "2024", "'s", "é", "e\u0301", "鱼", "🐠", "½"]
FRAGMENTS += ["<|im_start|>", "<|endoftext|>", "<s>", "[MASK]", "<mask>", "<think>", "<fim_pad>"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join))
@example("Steps:\n\n1. Mix")
@example("[\n    1")
def test_generated_strings(pair, text):
    assert_same(pair, text)


def test_a_files_training_settings_cut_and_pad_nothing(smollm_folder, tmp_path):
    copy_tokenizer(smollm_folder, tmp_path)
    saved = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    expected = saved.encode("one two three four five").ids
    saved.enable_truncation(3)
    saved.enable_padding(length=8)
    saved.save(path)
    assert Tokenizer.load(tmp_path).encode("one two three four five") == expected


def test_a_token_that_only_the_config_adds(smollm_folder, tmp_path):
    copy_tokenizer(smollm_folder, tmp_path)
    added = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    new = {"49152": {"content": "<|new|>", "special": True}}
    edit_json(path, added_tokens_decoder=added["added_tokens_decoder"] | new)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("<|new|>") == [49_152]
    assert (tokenizer.tags["<|new|>"], 49_152 in tokenizer.special_ids) == (49_152, True)
