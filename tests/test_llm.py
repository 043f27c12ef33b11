import importlib.metadata
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import shoal
from shoal import LLM, RequestError, SamplingParams, ShoalError
from shoal.engine.worker.model_runner import ModelRunner
from tests.tiny import VOCABULARY, random_tokens

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


def test_one_prompt_or_many(tiny):
    a, b = random_tokens(5, 1), random_tokens(9, 2)
    assert tiny.generate([a, b], GREEDY) == tiny.generate(a, GREEDY) + tiny.generate(b, GREEDY)
    assert tiny.generate(torch.tensor([a, a]), GREEDY) == tiny.generate(a, GREEDY) * 2
    assert tiny.generate([]) == []
    assert tiny.logits(a).shape == (5, VOCABULARY)
    assert [len(logits) for logits in tiny.logits([a, b])] == [5, 9]


def test_logits_cover_cached_positions(tiny):
    prompt = random_tokens(70, 3)
    first = tiny.logits(prompt)
    assert tiny.generate(prompt, GREEDY)[0].cached_tokens == 64
    assert torch.equal(tiny.logits(prompt), first)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("text", "no tokenizer"),
        ([VOCABULARY], "outside"),
        ([], "empty"),
        ([1.5], "token ids"),
        ([1] * 250, "maximum context length is 256"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_runs(tiny, prompt, words):
    before = tiny.stats()
    with pytest.raises(RequestError, match=words):
        tiny.generate([[1, 2], prompt], GREEDY)
    assert tiny.stats() == before


def test_a_stream_joins_up_to_the_answer_and_frees_its_pages(smollm):
    messages = [{"role": "user", "content": "Name three fish."}]
    assert "".join(smollm.stream(messages, GREEDY)) == smollm.chat([messages], GREEDY)[0].text
    pieces = smollm.stream("Once upon a time", GREEDY)
    next(pieces)
    assert smollm.stats().kv_pages_used
    pieces.close()
    assert smollm.stats().kv_pages_used == 0


def test_a_stream_that_nobody_reads_blocks_nothing_and_can_be_read_later(smollm):
    params = SamplingParams(max_tokens=12, seed=3, frequency_penalty=1, regex="[a-z ]{90}")
    prompts = ["Once upon a time", "Meanwhile"]
    expected = [result.text for result in smollm.generate(prompts, params)]
    streams = [smollm.stream(prompt, params) for prompt in prompts]
    begun = [next(pieces) + next(pieces) for pieces in streams]
    other_thread = ThreadPoolExecutor(1)
    try:
        assert other_thread.submit(smollm.logits, [1, 2]).result(timeout=30).shape[0] == 2
        assert smollm.generate(prompts[1], params)[0].text == expected[1]
        assert [a + "".join(b) for a, b in zip(begun, streams, strict=True)] == expected
    finally:
        streams[0].close()


def test_one_streams_error_is_not_anothers(smollm):
    failing = smollm.stream("a", SamplingParams(regex=" the7", bad_words=["7"], temperature=0))
    text = next(failing)
    assert (
        "".join(smollm.stream("Meanwhile", GREEDY)) == smollm.generate("Meanwhile", GREEDY)[0].text
    )
    with pytest.raises(RequestError, match="bad_words"):  # noqa: PT012
        for piece in failing:
            text += piece
    assert text == " the"


def test_a_hook_can_read_its_own_llm_but_not_run_it(tiny):
    with tiny.hooks.register("model.norm", lambda *_: tiny.expert_load()):
        assert tiny.generate([1, 2], GREEDY)
    handle = tiny.hooks.register("model.norm", lambda *_: tiny.logits([1]))
    with handle, pytest.raises(ShoalError, match="a hook can't run"):
        tiny.generate([1, 2], GREEDY)
    assert tiny.stats().kv_pages_used == 0


def test_the_models_seed_decides_for_requests_that_have_none(tiny_folder):
    def answers(**options):
        llm, params = LLM(tiny_folder, **options), SamplingParams(max_tokens=8, ignore_eos=True)
        return [result.token_ids for result in llm.generate([[1, 2]] * 2, params)]

    first, second = answers(seed=7)
    assert first != second
    assert answers(seed=7) == [first, second] != answers(seed=8)
    assert answers() != answers()


def test_without_prefix_caching_nothing_is_reused(tiny, tiny_folder):
    llm, prompt = LLM(tiny_folder, enable_prefix_caching=False), random_tokens(70, 5)
    [expected] = tiny.generate(prompt, GREEDY)
    results = llm.generate(prompt, GREEDY) + llm.generate(prompt, GREEDY)
    assert results == [replace(expected, cached_tokens=0)] * 2  # other tests fill tiny's cache


def test_the_version_is_the_packages():
    assert shoal.__version__ == importlib.metadata.version("shoal")


def test_threads_take_turns(tiny):
    prompts = [random_tokens(6, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda prompt: tiny.generate(prompt, GREEDY)[0], prompts))
    assert results == tiny.generate(prompts, GREEDY)


def test_an_interrupted_step_leaves_no_unwritten_page_in_the_cache(tiny, tiny_folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm, prompt = LLM(tiny_folder), random_tokens(50, 4)
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt, GREEDY)
    [result] = llm.generate(prompt, GREEDY)
    assert (result.cached_tokens, result.token_ids) == (
        0,
        tiny.generate(prompt, GREEDY)[0].token_ids,
    )


def test_logits_that_are_not_finite_fail_one_request(tiny, tiny_copy):
    tensors = {k: v.clone() for k, v in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    llm = LLM(tiny_copy)
    for params in (GREEDY, SamplingParams(max_tokens=0, prompt_logprobs=1)):
        with pytest.raises(ShoalError, match="not finite"):
            llm.generate([0] * 40, params)
    assert llm.generate([5, 6], GREEDY) == tiny.generate([5, 6], GREEDY)


def test_closing(tiny_folder):
    with LLM(tiny_folder, tp=1) as llm:
        pass
    with pytest.raises(ShoalError, match="closed"):
        llm.generate([1])


def test_runs_without_ray(tiny_folder):
    script = (
        "import sys; sys.modules['ray'] = None; from shoal import LLM;"
        "print(LLM(sys.argv[1]).logits([1, 2]).shape[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_folder]) == b"2\n"


def test_arguments_of_the_wrong_kind_are_named(tiny):
    for field, call in {
        "messages": lambda: tiny.chat({"role": "user", "content": "Hi"}),
        "params": lambda: tiny.generate([5], {"max_tokens": 2}),
        "prompt": lambda: tiny.generate(None),
    }.items():
        with pytest.raises(RequestError, match=f"^{field}: must be"):
            call()
