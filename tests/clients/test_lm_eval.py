"""lm-eval through Shoal's endpoint, against lm-eval on transformers in fp32."""

import json

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager

from tests.tiny import SMOLLM

# Each capital, then cities that are easily taken for it.
CITIES = {
    "France": ["Paris", "Lyon", "Marseille"],
    "Japan": ["Tokyo", "Kyoto", "Osaka"],
    "Peru": ["Lima", "Cusco", "Arequipa"],
    "Australia": ["Canberra", "Sydney", "Melbourne"],
    "Kenya": ["Nairobi", "Mombasa", "Kisumu"],
    "Türkiye": ["Ankara", "Istanbul", "İzmir"],
    "Canada": ["Ottawa", "Toronto", "Montreal"],
    "Iceland": ["Reykjavík", "Akureyri", "Keflavík"],
    "Nigeria": ["Abuja", "Lagos", "Kano"],
    "Belize": ["Belmopan", "Belize City", "San Pedro"],
    "Myanmar": ["Naypyidaw", "Yangon", "Mandalay"],
    "Tanzania": ["Dodoma", "Dar es Salaam", "Arusha"],
    "Morocco": ["Rabat", "Casablanca", "Marrakesh"],
    "Brazil": ["Brasília", "Rio de Janeiro", "São Paulo"],
    "Burundi": ["Gitega", "Bujumbura", "Ngozi"],
    "Switzerland": ["Bern", "Zurich", "Geneva"],
}
QUESTION = {"doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:"}
TASKS = {
    "choice": QUESTION
    | {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "The capital of {{country}} is called",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n", ";", " and", " which"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "We flew to {{choices[0]}}, the capital of {{country}}, in the spring.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"country": country, "choices": cities} for country, cities in CITIES.items()]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {
        "data_files": {"test": str(folder / "rows.jsonl")},
        "cache_dir": str(folder / "cache"),
    }
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | task))
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lambda back_end, **arguments: lm_eval.simple_evaluate(
        back_end,
        arguments,
        list(TASKS),
        task_manager=manager,
        device="cpu",
        batch_size=4,
        bootstrap_iters=0,
    )


@pytest.fixture(scope="module")
def reference(evaluate):
    return evaluate("hf", pretrained=SMOLLM, dtype="float32")


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_the_scores_are_the_same(url, evaluate, reference, tokenizer):
    where = {"base_url": f"{url}/completions", "tokenizer_backend": tokenizer}
    ours = evaluate("local-completions", model=SMOLLM, **where)
    print(ours["results"], reference["results"], sep="\n")  # shown by ARGS=-s

    def both(task, metric):
        return [run["results"][task][f"{metric},none"] for run in (ours, reference)]

    for task, metric in (("choice", "acc"), ("choice", "acc_norm"), ("generation", "exact_match")):
        assert 0 < both(task, metric)[0] == both(task, metric)[1] < 1
    perplexity, expected = both("perplexity", "word_perplexity")
    assert perplexity == pytest.approx(expected, rel=0.002)

    def responses(run, task):
        return [each for sample in run["samples"][task] for each in sample["filtered_resps"]]

    assert responses(ours, "generation") == responses(reference, "generation")
    likelihoods, expected = ([x for x, _ in responses(run, "choice")] for run in (ours, reference))
    assert likelihoods == pytest.approx(expected, abs=0.02)
