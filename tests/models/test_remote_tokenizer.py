"""A tokenizer that comes as code, as Jiuge's does."""

import io
import json

import pytest
import sentencepiece

from shoal import LLM, SamplingParams, ShoalError
from tests.models.zoo import build, save

CODE = """
import os, sentencepiece
from transformers import PreTrainedTokenizer

open(os.environ["TOKENIZER_RAN"], "w").close()

class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **options):
        self.pieces = sentencepiece.SentencePieceProcessor(vocab_file)
        super().__init__(**options)

    vocab_size = property(lambda self: len(self.pieces))

    def get_vocab(self):
        return {self.pieces.id_to_piece(i): i for i in range(self.vocab_size)}

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.pieces.id_to_piece(index)
"""


def test_its_code_runs_only_when_trusted_and_text_survives(tmp_path, monkeypatch):
    folder = save("jiuge 7b", build("jiuge 7b", vocab_size=300), tmp_path / "model")
    trained, sentences = io.BytesIO(), iter(["the fish swim in the sea", "a shoal of fish"] * 9)
    sizes = {"vocab_size": 290, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=trained, **sizes
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "own.py").write_text(CODE)
    settings = {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "OwnTokenizer"})
    )
    monkeypatch.setenv("TOKENIZER_RAN", str(tmp_path / "ran"))
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )

    with pytest.raises(ShoalError, match="--trust-remote-code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()

    llm = LLM(folder, trust_remote_code=True)
    tokens = iter(llm.encode("the fish 鱼 swim"))
    count = len(llm.encode("the fish 鱼 swim"))
    with llm.hooks.register("lm_head", lambda _, logits: logits[0, next(tokens)].fill_(1e4)):
        [result] = llm.generate("a shoal", SamplingParams(max_tokens=count))
    assert result.text == " the fish 鱼 swim"
