"""Finds the first layer at which a model's activations differ from those of transformers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.errors import ShoalError, first_line
from shoal.llm import LLM
from shoal.models.architecture import Architecture
from shoal.models.files import read_json
from shoal.models.hooks import firing_rank
from shoal.models.loading.spelling import Spelling

WORST_FACTOR = 5  # times the tolerance, for one position: rounding doesn't fall on all evenly
_NEAR_TIE = 0.01  # of a token's best routing score


@dataclass(frozen=True)
class Comparison:
    """Relative L2 errors at each hook point that transformers has too, in the order computed."""

    errors: dict[str, float]  # at the 90th percentile of positions
    worst: dict[str, tuple[float, int]] = field(default_factory=dict)  # the error, and its position

    def first_divergence(self, tolerance: float = 0.01) -> str | None:
        """The first point with an error over the tolerance, or with one position far over it."""
        for name, error in self.errors.items():
            worst, _ = self.worst.get(name, (error, 0))
            if not (error <= tolerance and worst <= WORST_FACTOR * tolerance):  # or is NaN
                return name
        return None


class _SameNearTies(TorchFunctionMode):
    """Makes transformers' routers break near-ties as Shoal's did, and follow it in nothing else.

    Rounding can tip a near-tie either way, which would change that position and all after it.
    """

    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._chosen: Tensor | None = None  # by Shoal in the running layer, [tokens, top k]

    def enter_layer(self, chosen: Tensor, *_: Any) -> None:
        self._chosen = chosen.long()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_top_k = func in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2
        if not is_top_k or self._chosen is None:
            return func(*args, **kwargs or {})
        scores, *rest = args  # [tokens, experts], or [tokens, groups of experts]
        columns = self._chosen.to(scores.device) * scores.shape[1] // self._experts
        margin = _NEAR_TIE * scores.amax(dim=1, keepdim=True).abs()
        favoured = scores + margin * torch.zeros_like(scores).scatter(1, columns, 1)
        ids = func(favoured, *rest, **kwargs or {}).indices
        return torch.return_types.topk((scores.gather(1, ids), ids))


def compare(llm: LLM, token_ids: list[int], reference: Any = None) -> Comparison:
    """Run the tokens in `llm` and in a transformers model: by default the same one, in fp32."""
    seen: defaultdict[str, defaultdict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    with llm.hooks.register("*", lambda n, x: seen[n][firing_rank.get()].append(x.cpu().clone())):
        llm.logits(token_ids)
    # Each rank's tensor, for each point.
    ours = {
        name: [torch.cat(ranks[rank]).float().flatten(1) for rank in sorted(ranks)]
        for name, ranks in seen.items()
    }
    config, reference = llm.model_config, reference or _load(llm)
    spell = Spelling(Architecture.read(llm.folder).family.tensors)
    experts = config.experts.count if config.experts else 0
    theirs = _activations(reference, _modules(reference, ours, spell), token_ids, ours, experts)

    # Where transformers applies a scale after a module, Shoal has it inside.
    scales = {"model.embed_tokens": config.embedding_scale, "model.norm": config.logit_scale}
    if hasattr(reference.get_input_embeddings(), "embed_scale"):  # Gemma has it inside too
        del scales["model.embed_tokens"]
    errors, worst = {}, {}
    for name in filter(theirs.__contains__, ours):
        expected = theirs[name].float().reshape(len(token_ids), -1) * scales.get(name, 1)
        whole = ours[name][0] if ours[name][0].shape == expected.shape else torch.cat(ours[name], 1)
        if whole.shape != expected.shape:
            continue  # ranks have some KV heads in common
        by_position = (whole - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
        errors[name] = float(by_position.quantile(0.9))
        worst[name] = float(by_position.max()), int(by_position.argmax())
    return Comparison(errors, worst)


def _load(llm: LLM) -> Any:
    import transformers as hf

    options: dict[str, Any] = {"dtype": torch.float32, "experts_implementation": "eager"}
    if llm.model_config.attention_soft_cap:  # its other implementations leave that out
        options["attn_implementation"] = "eager"
    model_type = Architecture.read(llm.folder).model_type
    if model_type == "kimi_k2":  # which transformers knows only as DeepSeek-V3
        settings = read_json(llm.folder / "config.json") | {"model_type": "deepseek_v3"}
        options["config"] = hf.AutoConfig.for_model(**settings)
    is_causal = model_type not in ("idefics3", "kimi_k25", "mistral3", "smolvlm")
    loader: Any = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForImageTextToText
    try:
        return loader.from_pretrained(llm.folder, trust_remote_code=False, **options)
    except (ValueError, ImportError, OSError) as error:
        raise ShoalError(f"transformers can't load this model: {first_line(error)}") from None


def _modules(model: Any, points: Iterable[str], spell: Spelling) -> dict[str, Any]:
    """transformers' module for each hook point that has one."""
    named = {
        re.sub(r"\.(language|text)_model", "", name.replace("block_sparse_moe", "mlp")): module
        for name, module in model.named_modules()
    }
    found = {point: named.get(point, named.get(spell(point))) for point in points}
    # Granite 4's shared MLP is a module of its own there, and not a part of the mixture.
    parts = {point for point in found if f"{point.removesuffix('.mlp')}.shared_mlp" in named}
    return {
        point: module
        for point, module in found.items()
        if module is not None and not (point in parts and point.endswith(".mlp"))
    }


def _activations(
    model: Any,
    modules: dict[str, Any],
    token_ids: list[int],
    ours: dict[str, list[Tensor]],
    experts: int,
) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        found[name] = (output[0] if isinstance(output, tuple) else output).cpu().clone()

    handles = [module.register_forward_hook(partial(keep, n)) for n, module in modules.items()]
    ties = _SameNearTies(experts)
    for name, module in modules.items():
        if chosen := ours.get(f"{name}.mlp.expert_ids"):
            handles.append(module.register_forward_pre_hook(partial(ties.enter_layer, chosen[0])))
    try:
        with torch.no_grad(), ties:
            found["lm_head"] = model(torch.tensor([token_ids], device=model.device)).logits.cpu()
    finally:
        for handle in handles:
            handle.remove()
    return found
