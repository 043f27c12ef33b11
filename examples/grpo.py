"""GRPO on a CPU: Shoal samples the rollouts, and transformers trains on them.

The model learns to answer a sum correctly, and to finish in time.
Run `python examples/grpo.py [STEPS]`.
"""

import random
import re
import sys
from itertools import product
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from shoal import LLM, Result, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS, GROUP, MAX_TOKENS = 20, 2, 8, 16
LEARNING_RATE, CLIP = 2e-5, 0.2

Sum = tuple[int, int]


def rollouts(llm: LLM, sums: list[Sum], n: int, seed: int) -> tuple[list[Result], list[float]]:
    """`n` answers to each sum, and their rewards."""
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
    params = SamplingParams(n=n, seed=seed, temperature=1, max_tokens=MAX_TOKENS, logprobs=0)
    results = llm.chat(chats, params)
    return results, [reward(result, sum(sums[i // n])) for i, result in enumerate(results)]


def reward(result: Result, total: int) -> float:
    """Half for ending on the right number, and half for stopping within `MAX_TOKENS`."""
    is_right = re.findall(r"\d+", result.text)[-1:] == [str(total)]
    return (is_right + (result.finish_reason == "stop")) / 2


def loss(policy: torch.nn.Module, results: list[Result], rewards: list[float]) -> Tensor:
    groups = torch.tensor(rewards).view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    # Each is [rollouts, tokens]. Sums of two digits give prompts of one length.
    prompts = torch.tensor([result.prompt_token_ids for result in results])
    tokens = pad_sequence([torch.tensor(r.token_ids) for r in results], batch_first=True)
    sampled = [torch.tensor([entry.logprob for entry in r.logprobs]) for r in results]
    is_real = pad_sequence([torch.ones_like(each) for each in sampled], batch_first=True)

    inputs = torch.cat([prompts, tokens[:, :-1]], dim=1)
    logits = policy(inputs, logits_to_keep=tokens.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    ratio = (logprobs - pad_sequence(sampled, batch_first=True)).exp()
    gains = torch.stack([ratio, ratio.clamp(1 - CLIP, 1 + CLIP)]) * advantages.view(-1, 1)
    return -(gains.amin(0) * is_real).sum() / is_real.sum()


def main(steps: int = STEPS) -> None:
    shuffler, sums = random.Random(0), list(product(range(1, 10), repeat=2))
    shuffler.shuffle(sums)
    held_out, training = sums[:16], sums[16:]
    llm = LLM(MODEL, kv_cache_tokens=4096)
    policy = AutoModelForCausalLM.from_pretrained(llm.folder, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, fused=True)

    def evaluate() -> None:
        results, rewards = rollouts(llm, held_out, n=4, seed=0)
        print(
            f"held out, version {results[0].weight_version}: reward {fmean(rewards):.2f}, "
            f"{fmean(each == 1 for each in rewards):.0%} right and in time"
        )

    evaluate()
    for step in range(1, steps + 1):
        results, rewards = rollouts(llm, shuffler.sample(training, PROMPTS), GROUP, seed=step)
        loss(policy, results, rewards).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(policy.named_parameters())
        print(f"step {step}: reward {fmean(rewards):.2f}", flush=True)
    evaluate()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
