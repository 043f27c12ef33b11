"""Serves a small random mixture of experts on rank and expert actors, and checks its logits.

With two GPUs or more it runs on them, over NCCL. Otherwise it runs on the CPU, over Gloo.
"""

import argparse
import json
import os
import sys
import tempfile
import urllib.request
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

from shoal.engine.checks.findings import Finding, verdict
from shoal.kernels.platforms import choose_platform
from shoal.tools.local_server import local_server

VOCABULARY = 20  # the API lists this many logprobs, which are then all of a position's logits
PROMPT_TOKENS, NEW_TOKENS, TOLERANCE = 40, 12, 0.005


def write_model(folder: str, layers: int = 2) -> Any:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=32,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=64,
        max_position_embeddings=256,
        initializer_range=0.06,
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def logit_errors(url: str, reference: Any) -> tuple[float, float]:
    """In prefill and in decode. Logprobs give logits but for their mean, so that is taken off."""
    prompt = torch.randint(VOCABULARY, (PROMPT_TOKENS,)).tolist()
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "seed": 0, "ignore_eos": True}
    body |= {"echo": True, "logprobs": VOCABULARY, "return_token_ids": True}
    [choice] = call(f"{url}/v1/completions", body)["choices"]
    rows = choice["logprobs"]["top_logprobs"][1:]
    ours = torch.tensor([[row[f"token_id:{i}"] for i in range(VOCABULARY)] for row in rows])
    with torch.no_grad():
        [theirs] = reference(torch.tensor([prompt + choice["token_ids"][:-1]])).logits
    ours, theirs = (each - each.mean(dim=1, keepdim=True) for each in (ours, theirs))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    return float(errors[:PROMPT_TOKENS].quantile(0.9)), float(errors[PROMPT_TOKENS:].quantile(0.9))


def check(options: dict[str, Any], reference: Any) -> Finding:
    # CPU actors on one host would otherwise use shared memory.
    with local_server(options, env=os.environ | {"SHOAL_SHARED_MEMORY": "0"}) as server:
        prefill, decode = logit_errors(server.url, reference)
        [replica] = call(f"{server.url}/status")["replicas"]
    actors = replica["ranks"] + replica["experts"]
    tp, ep, pp = options["tp"], options["ep"], options.get("pp", 1)
    is_whole = len({(each["node"], each["pid"]) for each in actors}) == tp * pp + ep
    extras = f", pp {pp}" * (pp > 1) + ", dp_attention" * options.get("dp_attention", False)
    return Finding(
        f"tp {tp}, ep {ep}{extras}",
        verdict(is_whole and max(prefill, decode) <= TOLERANCE),
        f"{len(actors)} actors over {actors[0]['collectives']} on "
        f"{', '.join(sorted({each['device'] for each in actors}))}: error {prefill:.3%} in prefill "
        f"and {decode:.3%} in decode, allowed {TOLERANCE:.1%}",
    )


def default_runs() -> list[dict[str, Any]]:
    platform = choose_platform("auto")
    count = platform.module.device_count() if platform.is_accelerator else 0
    if count < 2:
        return [{"device": "cpu", "tp": 2, "ep": 2}]
    every, half = {"tp": min(count, 16), "ep": 0}, {"tp": count // 2, "ep": 0}
    return [every, half | {"ep": count // 2}, half | {"pp": 2}, every | {"dp_attention": True}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, help="by default, as many as the host's GPUs allow")
    parser.add_argument("--ep", type=int, default=0)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--dp-attention", action="store_true")
    parser.add_argument("--address", help="a Ray cluster, of which this host runs Serve's proxy")
    parser.add_argument("--folder", help="where to write the model, which every node must see")
    given = parser.parse_args()
    layout = {name: getattr(given, name) for name in ("tp", "ep", "pp", "dp_attention")}
    is_given = given.tp or given.pp > 1
    runs = [layout | {"tp": given.tp or 1}] if is_given else default_runs()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        reference, has_failed = write_model(folder, max(2, given.pp)), False
        for run in runs:
            options = {"model": folder, "address": given.address, "max_num_seqs": 4} | run
            finding = check(options, reference)
            print(finding.row(name_width=12), flush=True)
            has_failed |= finding.has_failed
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
