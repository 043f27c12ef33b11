"""Embeddings and scores from small random models, with transformers as the reference."""

import json
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from shoal import LLM, RequestError, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.models.hub import find_model
from shoal.tools.convert import convert
from tests.adapters import write_adapter
from tests.encoders import MINILM, RERANKER, write_base_model, write_modules
from tests.gpu.plugins import needs_triton
from tests.in_process import in_process_cluster
from tests.tiny import VOCABULARY, write_llama

RNG = random.Random(0)
INPUTS = [RNG.choices(range(3, VOCABULARY), k=n) for n in (1, 37, 5, 254, 1, 120, 200, 2)]
POOLS = {
    "mean_tokens": lambda hidden: hidden.mean(dim=0),
    "cls_token": lambda hidden: hidden[0],
    "max_tokens": lambda hidden: hidden.amax(dim=0),
    "lasttoken": lambda hidden: hidden[-1],
}
KERNELS = ["reference", "cpu", pytest.param("triton", marks=needs_triton)]


@torch.no_grad()
def expected(model, mode, inputs=INPUTS):
    return torch.stack([POOLS[mode](model(torch.tensor([ids]))[0][0]) for ids in inputs])


def error(ours, theirs):
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max()


def embedder(folder, model_type="bert", mode="mean_tokens", *modules):
    model = write_base_model(folder, model_type)
    write_modules(folder, {f"pooling_mode_{name}": name == mode for name in POOLS}, *modules)
    return model


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("model_type", "mode"),
    [("bert", "mean_tokens"), ("xlm-roberta", "cls_token"), ("qwen3", "lasttoken")],
)
def test_embeddings_match_transformers(tmp_path, model_type, mode, kernels):
    model, inputs = (
        embedder(tmp_path, model_type, mode),
        INPUTS[: 3 if kernels == "triton" else None],
    )
    with LLM(tmp_path, kernels=kernels) as llm:
        assert error(llm.embed(inputs), expected(model, mode, inputs)) < 0.005


@pytest.mark.parametrize("mode", POOLS)
def test_each_mode_in_fp32(tmp_path, mode):
    model = embedder(tmp_path, "bert", mode, "Normalize")
    with LLM(tmp_path, dtype="float32") as llm:
        assert error(llm.embed(INPUTS), F.normalize(theirs := expected(model, mode))) < 1e-5
        assert error(llm.embed(INPUTS, dimensions=9), F.normalize(theirs[:, :9])) < 1e-5


@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean_tokens"), ("qwen3", "lasttoken")])
def test_a_vectors_bits_depend_on_nothing_else(tmp_path, model_type, mode):
    embedder(tmp_path, model_type, mode, "Normalize")
    with LLM(tmp_path) as llm:
        together = llm.embed(INPUTS)
        assert torch.equal(torch.cat([llm.embed(each) for each in INPUTS]), together)
    with LLM(tmp_path, threads=1, max_num_batched_tokens=7, max_num_seqs=3) as llm:
        assert torch.equal(llm.embed(INPUTS[::-1]).flip(0), together)


def test_inputs_are_packed_into_few_steps(tmp_path):
    embedder(tmp_path)
    with (
        LLM(tmp_path) as llm,
        llm.hooks.register("model.layers.1", lambda _, x: rows.append(len(x))),
    ):
        rows = []
        llm.embed(INPUTS)
    assert (sum(rows), len(rows)) == (sum(map(len, INPUTS)), 2)


@needs_triton
@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean_tokens"), ("qwen3", "lasttoken")])
def test_on_an_imitation_gpu_with_triton(imitation, tmp_path, model_type, mode):
    model, inputs = embedder(tmp_path, model_type, mode), [INPUTS[i] for i in (0, 1, 2, 4, 7)]
    with LLM(tmp_path, exact=True, max_num_seqs=2, max_num_batched_tokens=8) as llm:
        together = llm.embed(inputs)
        assert torch.equal(torch.cat([llm.embed(each) for each in inputs]), together)
    assert ("replay", "main") in imitation.log
    assert error(together, expected(model, mode, inputs)) < 0.005


def test_quantised_weights(tmp_path):
    model = embedder(tmp_path)
    with LLM(tmp_path, quantization="int8") as llm:
        assert 0.001 < error(llm.embed(INPUTS), expected(model, "mean_tokens")) < 0.05


def test_a_converted_model_keeps_its_pooling(tmp_path):
    model = embedder(original := tmp_path / "original", "bert", "cls_token")
    convert(EngineConfig(model=str(original), quantization="int8"), tmp_path / "converted")
    with LLM(tmp_path / "converted") as llm:
        assert error(llm.embed(INPUTS), expected(model, "cls_token")) < 0.05


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("most", [None, 16, 17])
def test_scores_match_transformers(tmp_path, model_type, most):
    model = write_base_model(tmp_path, model_type, scores=True, vocab_size=30_522)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(MINILM) / name, tmp_path)
    tokenizer, query = AutoTokenizer.from_pretrained(find_model(MINILM)), "Where do cod live? " * 2
    documents = [
        "Cod live in the cold, deep sea. " * 3,
        "No.",
        "Where do eels hide? " * 2,
        "A b " * 4,
    ]
    cut = {"truncation": bool(most), "max_length": most, "return_tensors": "pt"}
    with torch.no_grad():
        theirs = [
            model(**tokenizer(query, each, **cut)).logits.sigmoid().item() for each in documents
        ]
    with LLM(tmp_path, dtype="float32") as llm:
        assert llm.score(query, documents, truncate_prompt_tokens=most) == pytest.approx(
            theirs, abs=1e-5
        )
        with pytest.raises(RequestError, match="can't embed; it can only rerank"):
            llm.embed("a")


def test_what_a_model_cant_do_is_refused(tmp_path, tiny):
    embedder(tmp_path, "qwen3", "lasttoken")
    with LLM(tmp_path) as llm:
        for ask in (
            llm.generate,
            llm.logits,
            lambda _: llm.chat([{"role": "user", "content": "a"}]),
        ):
            with pytest.raises(RequestError, match="can't generate text; it can only embed"):
                ask([5])
    with pytest.raises(RequestError, match="can't rerank; it can only generate text"):
        tiny.score("a", ["b"])
    with pytest.raises(ShoalError, match="leave out speculate"):
        LLM(tmp_path, speculate="ngram")


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_language_model_still_generates_beside_such_files(tmp_path, tiny, mode, caplog):
    write_modules(write_llama(tmp_path), {"pooling_mode": mode})
    params = SamplingParams(temperature=0, max_tokens=5)
    with LLM(tmp_path) as llm:
        assert llm.generate([5], params)[0].token_ids == tiny.generate([5], params)[0].token_ids
        if mode == "mean":
            assert "can't embed" in caplog.text
        else:
            assert llm.embed([5]).shape == (1, 60)


def test_the_length_is_the_one_that_the_model_was_trained_for(tmp_path):
    embedder(tmp_path, "xlm-roberta")
    with LLM(tmp_path) as llm:
        assert llm.max_model_len == 254
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 36}))
    with LLM(tmp_path) as llm:
        with pytest.raises(RequestError, match="is 36 tokens, but item 1 has 37"):
            llm.embed(INPUTS)
        assert torch.equal(
            llm.embed(INPUTS[1], truncate_prompt_tokens=-1), llm.embed(INPUTS[1][:36])
        )
    with LLM(tmp_path, max_model_len=254) as llm:
        assert len(llm.embed(INPUTS)) == len(INPUTS)


@pytest.mark.parametrize(
    ("pooling", "modules", "cause"),
    [
        ({"pooling_mode": "mean"}, ["Dense"], "Dense is not supported"),
        ({"pooling_mode": "weightedmean"}, [], "'weightedmean' is not supported"),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
            [],
            r"'cls\+mean' is not",
        ),
    ],
)
def test_pooling_that_isnt_supported_is_refused_by_name(tmp_path, pooling, modules, cause):
    write_base_model(tmp_path, "bert")
    write_modules(tmp_path, pooling, *modules)
    with pytest.raises(ShoalError, match=cause):
        LLM(tmp_path)


def test_a_prompt_is_put_before_a_text(tmp_path):
    folder = shutil.copytree(find_model(MINILM), tmp_path / "model")
    prompts = {"prompts": {"query": "query: ", "page": "passage: "}, "default_prompt_name": "page"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    with LLM(folder) as llm, LLM(MINILM) as plain:
        ours = torch.cat([llm.embed("cod"), llm.embed("cod", prompt_name="query")])
        assert torch.equal(ours, plain.embed(["passage: cod", "query: cod"]))
        with pytest.raises(RequestError, match="prompt_name: this model's are: query, page"):
            llm.embed("cod", prompt_name="title")


def test_a_rerankers_prompt_and_an_embedders_own_dimensions(tmp_path):
    settings = {"prompts": {"q": "find: "}, "default_prompt_name": "q", "truncate_dim": 64}
    for name, model in (("reranker", RERANKER), ("embedder", MINILM)):
        folder = shutil.copytree(find_model(model), tmp_path / name)
        (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with LLM(tmp_path / "reranker") as llm, LLM(RERANKER) as plain:
        assert llm.score("cod", "Cod swim.") == plain.score("find: cod", "Cod swim.")
    with LLM(tmp_path / "embedder") as llm:
        assert llm.embed("cod").shape == (1, 64)


def test_a_decoder_that_attends_both_ways_doesnt_embed(tmp_path, caplog):
    write_modules(write_llama(tmp_path, is_causal=False), {"pooling_mode": "lasttoken"})
    with LLM(tmp_path) as llm, pytest.raises(RequestError, match="can't embed"):
        llm.embed([5])
    assert "is_causal: False is not supported" in caplog.text


def write_unigram_tokenizer(folder):
    """Its file keeps a space at the end of a text, which transformers' class for it drops."""
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [(piece, -1.0) for piece in [*specials, "▁", "▁a", "▁b", "a", "b"]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "XLMRobertaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
def test_an_encoders_text_is_split_as_in_transformers(tmp_path, model_type):
    model, tokenizer = embedder(tmp_path, model_type), write_unigram_tokenizer(tmp_path)
    texts = ["a b", "a b ", "  a   b  ", "a\nb\n", " ", "a </s> b"]
    theirs = expected(model, "mean_tokens", tokenizer(texts).input_ids)
    with LLM(tmp_path, dtype="float32") as llm:
        assert error(llm.embed(texts), theirs) < 1e-5


def test_norms_may_be_called_gamma_and_beta(tmp_path):
    model, file = embedder(tmp_path), tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    with LLM(tmp_path, dtype="float32") as llm:
        assert error(llm.embed(INPUTS), expected(model, "mean_tokens")) < 1e-5
    save_file(old | {"embeddings.LayerNorm.bias": torch.zeros(60)}, file)
    with pytest.raises(ShoalError, match="both its old and its new names"):
        LLM(tmp_path)


@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean_tokens"), ("qwen3", "lasttoken")])
def test_an_embedders_adapter_matches_peft(tmp_path, model_type, mode):
    model, inputs = embedder(folder := tmp_path / "model", model_type, mode), INPUTS[:3]
    theirs = expected(write_adapter(model, tmp_path / "lora"), mode, inputs)
    options = {"dtype": "float32", "lora_modules": {"tuned": str(tmp_path / "lora")}}
    most = 1e-5 if model_type == "bert" else 0.005  # a decoder's KV cache has 16 bits
    with LLM(folder, **options) as llm:
        assert error(plain := llm.embed(inputs), expected(model, mode, inputs)) < most
        assert error(ours := llm.embed(inputs, lora="tuned"), theirs) < most < error(plain, theirs)
    with in_process_cluster(folder) as cluster:
        cluster.start(1, **options)
        reply = cluster.http.post("/v1/embeddings", json={"model": "tuned", "input": inputs}).json()
    assert [each["embedding"] for each in reply["data"]] == ours.tolist()


def test_a_rerankers_adapter_matches_peft(tmp_path):
    model = write_base_model(folder := tmp_path / "model", "xlm-roberta", scores=True)
    tokenizer, documents = write_unigram_tokenizer(folder), ["b a b", "a"]
    adapted = write_adapter(model, tmp_path / "lora", target_modules=["query", "value"])
    pairs = tokenizer(["a b"] * 2, documents, padding=True, return_tensors="pt")
    theirs = pytest.approx(adapted(**pairs).logits.sigmoid().flatten().tolist(), abs=1e-5)
    options = {"dtype": "float32", "lora_modules": {"tuned": str(tmp_path / "lora")}}
    with LLM(folder, **options) as llm:
        assert llm.score("a b", documents) != theirs
        assert (ours := llm.score("a b", documents, lora="tuned")) == theirs
    with in_process_cluster(folder) as cluster:
        cluster.start(1, **options)
        body = {"model": "tuned", "query": "a b", "documents": documents}
        results = cluster.http.post("/v1/rerank", json=body).json()["results"]
    assert {each["index"]: each["relevance_score"] for each in results} == dict(enumerate(ours))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("model_type", "pad"), [("xlm-roberta", 1), ("bert", 0)])
def test_only_robertas_positions_skip_padding_tokens(tmp_path, model_type, pad, kernels):
    model = embedder(tmp_path, model_type)
    inputs = [[5, pad, 6, pad, pad, 7], [pad], [8, 9], [pad, 5, pad]]
    with LLM(tmp_path, kernels=kernels) as llm:
        together, alone = llm.embed(inputs), llm.embed(inputs[1])
    assert error(together, theirs := expected(model, "mean_tokens", inputs)) < 0.005
    assert error(alone, theirs[1:2]) < 0.005
    assert kernels == "reference" or torch.equal(alone, together[1:2])  # PyTorch's aren't exact


@pytest.mark.parametrize("root", ["", "model."])
def test_a_decoder_saved_without_its_untied_head_only_embeds(tmp_path, root):
    model, file = embedder(tmp_path, "qwen3", "lasttoken"), tmp_path / "model.safetensors"
    assert not model.config.tie_word_embeddings
    save_file({root + name: tensor.clone() for name, tensor in load_file(file).items()}, file)
    with LLM(tmp_path) as llm:
        assert error(llm.embed(INPUTS), expected(model, "lasttoken")) < 0.005
        with pytest.raises(RequestError, match="can't generate text; it can only embed"):
            llm.generate([5])
