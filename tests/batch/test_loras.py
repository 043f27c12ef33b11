"""Jobs with LoRA adapters."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from shoal import LLM, SamplingParams, ShoalError
from tests.adapters import write_adapter
from tests.batch.harness import Bench, request

PROMPT, SETTINGS = [5, 6, 7], {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def job(tagged_folder, tmp_path):
    """A bench, its options, and each adapter's answer."""
    modules, model = {}, AutoModelForCausalLM.from_pretrained(tagged_folder)
    for seed, name in enumerate("ab"):
        write_adapter(model, modules.setdefault(name, tmp_path / name), seed)
    with LLM(tagged_folder, lora_modules=modules) as llm:
        results = llm.generate([PROMPT] * 3, SamplingParams(**SETTINGS), lora=["a", "b", None])
    texts = [result.text for result in results]
    assert len(set(texts)) == 3
    return Bench(tagged_folder, tmp_path), SETTINGS | {"lora_modules": modules}, texts


def test_a_row_chooses_its_adapter_or_takes_the_jobs(job):
    bench, options, (a, b, base) = job
    bench.write([{"prompt": PROMPT, "lora": name} for name in ("a", None, "c")])
    bench.run(**options, lora="b")
    assert [row["answer"] for row in bench.read()] == [a, b, None]
    assert "no adapter is called 'c'" in bench.read()[2]["error"]

    bench.write([request(name, model=name, prompt=PROMPT) for name in ("a", str(bench.model))])
    bench.run(**options, overwrite=True)
    bodies = [row["response"]["body"] for row in bench.read()]
    assert [body["choices"][0]["text"] for body in bodies] == [a, base]
    assert bodies[0]["model"] == "a"


def test_a_job_never_mixes_two_versions_of_an_adapter(job, monkeypatch):
    bench, options, _ = job
    bench.write([{"prompt": PROMPT}] * 30)
    bench.interrupted(10, **options, lora="a")
    with monkeypatch.context() as patch:  # as on a node whose copy differs
        patch.setattr("shoal.engine.worker.worker.find_adapter", lambda *_: bench.folder / "b")
        with pytest.raises(ShoalError, match="has changed since the job began"):
            bench.run(**options, lora="a")
    shutil.copytree(bench.folder / "b", bench.folder / "a", dirs_exist_ok=True)
    with pytest.raises(ShoalError, match="lora_modules"):
        bench.run(**options, lora="a")
    with pytest.raises(ShoalError, match="option lora: 'c' is not in lora_modules"):
        bench.run(**options, lora="c")
