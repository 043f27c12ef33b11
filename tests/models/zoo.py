"""A small random model of each family, and the check that Shoal matches transformers on it."""

import json
import re
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from shoal import LLM, SamplingParams
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from tests.models.settings import FAMILIES, SCALES, VARIANTS
from tests.tiny import edit_json, logit_error, random_model, random_tokens, reference_logits

KERNELS = ["cpu", "reference", *["triton"] * (sys.platform == "linux")]
MTP_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite"]
MTP_FAMILIES += ["deepseek_v32", "glm_moe_dsa"]


def build(name, **changes):
    """A transformers model. For Jiuge, which it lacks, Granite stands in, or Qwen2 for the 7B."""
    model_type, settings = (FAMILIES | VARIANTS)[name]
    if stand_in := {"fm9g7b": "qwen2", "kimi_k2": "deepseek_v3"}.get(model_type):
        return random_model(stand_in, **settings | changes)
    if model_type in ("fm9g", "minicpm"):
        sizes = {"hidden_size": 60, "num_attention_heads": 6} | changes
        scale = (sizes["hidden_size"] // sizes["num_attention_heads"]) ** -0.5
        return random_model(
            "granite", **SCALES | {"attention_multiplier": scale} | settings | changes
        )
    model = random_model(model_type, **settings | changes)
    for key, table in model.state_dict().items():
        if key.endswith("tid2eid"):  # which begins as zeros
            experts = torch.rand(len(table), model.config.n_routed_experts).argsort()
            table.copy_(experts[:, : table.shape[1]])
    return model


def save(name, model, folder, **options):
    model.save_pretrained(folder, **options)
    model_type, config = (FAMILIES | VARIANTS)[name][0], model.config
    if model_type == "fm9g7b":
        unset = ["layer_types", "max_window_layers", "use_sliding_window"]
        edit_json(folder / "config.json", model_type=model_type, **dict.fromkeys(unset))
    elif model_type in ("fm9g", "minicpm"):
        scales = {
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": config.hidden_size / config.logits_scaling,
        }
        unset = dict.fromkeys([*SCALES, "attention_multiplier", "tie_word_embeddings"])
        edit_json(folder / "config.json", model_type=model_type, **scales, **unset)
    elif model_type == "kimi_k2":
        edit_json(folder / "config.json", model_type=model_type)
    elif model_type == "kimi_linear":  # transformers gives the dense layer the experts' name too
        rename_tensors(folder, lambda name: name.replace("0.block_sparse_moe", "0.mlp"))
    elif model_type == "nemotron_h":
        rename_tensors(folder, lambda name: re.sub(r"^model\.", "backbone.", name))
    elif model_type.startswith(("qwen3_5", "qwen4", "gemma4")):
        wrap(folder, model_type.removesuffix("_text"), "model.language_model")
    return folder


def rename_tensors(folder, rename, extra=None):
    tensors = {
        rename(name): x.clone() for name, x in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | (extra or {}), folder / "model.safetensors", metadata={"format": "pt"})


def wrap(folder, model_type, root):
    """As a model that sees images is published: its decoder under `root`, beside a tower."""
    config = json.loads((folder / "config.json").read_text())
    outer = {"model_type": model_type, "text_config": config, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(outer))
    outside = "language_model." * root.startswith("language_model")

    def rename(name):
        inner = re.sub(r"^model\.(language_model\.)?", f"{root}.", name)
        return outside + name if name.startswith("lm_head") else inner

    tower = f"{'' if outside else 'model.'}vision_tower.patch.weight"
    rename_tensors(folder, rename, {tower: torch.ones(3, 5)})


def state_tokens(folder, page_size, **options):
    """The room in the pool that one sequence's recurrent state takes, if it has any."""
    config = EngineConfig(model=str(folder), page_size=page_size, **options)
    return 2 * EngineSpec.resolve(config).state_pages * page_size


def with_mtp(name, folder):
    """Save a model and an MTP layer. Returns transformers' logits for two drafts in a row."""
    is_qwen = name.startswith("qwen")
    model = build(name, mlp_only_layers=[]) if is_qwen else build(name)
    dense = {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    own = {"layer_types": ["full_attention"], "mlp_only_layers": []} if is_qwen else dense
    block, hidden = build(name, num_hidden_layers=1, **own), model.config.hidden_size
    block.lm_head.weight = model.lm_head.weight
    block.save_pretrained(folder / "block")
    stored = load_file(folder / "block/model.safetensors")
    join, gains = torch.randn(hidden, 2 * hidden) * 0.1, torch.rand(2, hidden) + 0.5
    layer = "mtp.layers.0" if is_qwen else f"model.layers.{model.config.num_hidden_layers}"
    names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    if not is_qwen:
        names = [f"{layer}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    values = [*(gain - int(is_qwen) for gain in gains), join, block.model.norm.weight.detach()]
    extra = {f"{name}.weight": value for name, value in zip(names, values, strict=True)}
    extra |= {
        layer + n.split("layers.0")[1]: x.clone() for n, x in stored.items() if "layers.0" in n
    }
    rename_tensors(save(name, model, folder), str, extra)
    if not is_qwen:
        edit_json(folder / "config.json", num_nextn_predict_layers=1)

    @torch.no_grad()
    def draft_logits(tokens, draft):
        def predict(following, states):
            pairs = torch.stack([model.model.embed_tokens(torch.tensor(following)), states], dim=1)
            normed = F.rms_norm(pairs, [hidden], eps=model.config.rms_norm_eps) * gains
            return block.model(inputs_embeds=(normed.flatten(1) @ join.T)[None])[0][0]

        states = model.model(torch.tensor([tokens[:-1]]))[0][0]
        states = torch.cat([states, predict(tokens[1:], states)[-1:]])
        return model.lm_head(predict([*tokens[1:], draft], states)[-2:])

    return draft_logits


class NearTies(TorchFunctionMode):
    """Notes each router's or indexer's choice that was closer than the fp16 cache's rounding.

    Each is a position and a call's number. Those that are `flipped` go to the runner-up.
    """

    def __init__(self, flipped):
        super().__init__()
        self.found, self._flipped, self._calls = [], flipped, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_choice = function in (torch.topk, torch.Tensor.topk) and args[0].shape[:-2] in ((), (1,))
        if not is_choice or (k := result[0].shape[-1]) == args[0].shape[-1]:
            return result
        (values, ids), self._calls = args[0].flatten(0, -2).topk(k + 1), self._calls + 1
        for position in (values[:, -2] - values[:, -1] < 1e-3).nonzero().flatten().tolist():
            self.found.append((position, self._calls))
            if self.found[-1] in self._flipped:
                values[position, -2], ids[position, -2] = values[position, -1], ids[position, -1]
        return type(result)((values[:, :k].view_as(result[0]), ids[:, :k].view_as(result[1])))


def nearest_reference(reference, tokens, ours):
    """Its logits. A near-tie may fall either way, so there, and only there, it may follow ours."""

    def run(flipped):
        with NearTies(flipped) as ties:
            return reference_logits(reference, tokens), sorted(ties.found)

    flipped, (theirs, ties) = [], run([])
    for tie in ties:
        row = [tie[0]]
        if logit_error(ours[row], theirs[row]) >= 0.005:
            other, _ = run([*flipped, tie])
            flipped += [tie] * (logit_error(ours[row], other[row]) < 0.005)
            theirs, _ = run(flipped)
    return theirs


def errors(folder, reference, kernels, prepare=lambda llm: None, extra=list, **options):
    """The worst logit error in prefill, and in decode from the cache, then any `extra()` ones."""
    step_tokens = 9 if kernels == "triton" else 33
    with LLM(folder, kernels=kernels, max_num_batched_tokens=step_tokens, **options) as llm:
        prepare(llm)
        length, tokens, ours = _run(llm)
    theirs, parts = nearest_reference(reference, tokens, ours), (slice(length), slice(length, None))
    return [logit_error(ours[part], theirs[part]) for part in parts] + extra()


def _run(llm):
    length, steps = (14, 3) if llm.config.kernels == "triton" else (50, 20)  # it is interpreted
    prompt, seen = random_tokens(length), []
    # Not a hook, so that steps are recorded and replayed as usual.
    model, head = llm._engine._model, llm._engine._model.logits
    model.logits = lambda hidden: seen.append(head(hidden)) or seen[-1].clone()
    params = SamplingParams(max_tokens=steps + 1, seed=1, ignore_eos=True, prompt_logprobs=0)
    [result] = llm.generate(prompt, params)
    return length, prompt + result.token_ids[:-1], torch.cat(seen)
