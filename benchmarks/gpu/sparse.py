"""The stages for sparse attention: a few layers of a model, with random weights."""

import json
import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpu.checks import never_waits, same_bits, small_llm
from gpu.shapes import Setup
from shoal import SamplingParams
from shoal.engine.checks.findings import Finding, Verdict
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine_spec import EngineSpec

_OPERATIONS = ("attention", "select_rows", "compress", "rows", "streams", "route", "activation")


def check(setup: Setup, name: str) -> Iterator[Finding]:
    """The longest prompt passes the indexer's top-k, and takes several steps."""
    model, length = setup.shape.sparse[name], 3 * setup.shape.prefill_tokens
    draw, options = random.Random(0), {"load_format": "dummy", "max_model_len": length + 8}
    prompts = [draw.choices(range(100), k=each) for each in (length, 5, 1)]
    params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True, logprobs=0)

    def answers(**changes: bool) -> list[Any]:
        with small_llm(setup, folder, **options, **changes) as llm:
            return [result.logprobs for result in llm.generate(prompts, params)]

    def against_eager() -> tuple[Verdict, str]:
        return same_bits(answers(exact=True), answers(exact=True, enforce_eager=True))

    def against_prefill() -> tuple[Verdict, str]:
        with small_llm(setup, folder, **options, exact=True) as llm:
            [decoded] = llm.generate(prompts[0], params)
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
            [scored] = llm.generate(prompts[0] + decoded.token_ids, scoring)
        ours, theirs = decoded.logprobs, scored.prompt_logprobs[length:]
        return same_bits([[each.logprob for each in ours]], [[each.logprob for each in theirs]])

    def no_stray_waits() -> tuple[Verdict, str]:
        with small_llm(setup, folder, **options) as llm:
            return never_waits(setup, partial(llm.generate, prompts, params))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        for exact in (False, True):
            spec = EngineSpec.resolve(setup.config(folder, exact=exact, **options))
            plan, label = checks_for(spec), f"{name}{' exact' * exact}"
            for each in (each for key in _OPERATIONS for each in plan.get(key, ())):
                finding = each.run(spec.kernels, spec.source.dtype)
                yield replace(finding, name=f"{label}: {finding.name}")
        yield Finding.of(f"{name}: graph replay against eager, exact", against_eager)
        yield Finding.of(f"{name}: decode against prefill, exact", against_prefill)
        yield Finding.of(f"{name}: no stray synchronisation", no_stray_waits)
