"""vLLM's options that Shoal lacks: each is translated, has no effect here, or is unsupported.

An option is passed over only if it can change no answer, no route and nobody's access.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.config import USUAL_LORA_SLOTS
from shoal.frontend.sampling_params import MAX_LOGPROBS

SHORT_FLAGS = {
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-O": "optimization_level",
    "-pp": "pp",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tp",
}
_SWITCHES = {
    *("aggregate_engine_logging", "allow_credentials", "async_scheduling", "disable_cascade_attn"),
    *("disable_custom_all_reduce", "disable_fastapi_docs", "disable_frontend_multiprocessing"),
    *("disable_hybrid_kv_cache_manager", "disable_log_stats", "disable_sliding_window"),
    *("disable_uvicorn_access_log", "enable_auto_tool_choice", "enable_chunked_prefill"),
    *("enable_eplb", "enable_expert_parallel", "enable_flashinfer_autotune", "enable_lora"),
    *("enable_log_requests", "enable_prompt_tokens_details", "enable_reasoning"),
    *("enable_request_id_headers", "enable_sleep_mode", "exclude_tools_when_tool_choice_none"),
    *("language_model_only", "skip_mm_profiling", "skip_tokenizer_init", "use_tqdm_on_load"),
    *("fully_sharded_loras", "use_v2_block_manager"),
}
_OPPOSITES = {"enable": "disable", "disable": "enable"}
_PREFIX_CACHING_OFF = ("no_enable_prefix_caching", "disable_prefix_caching")
_RENAMED = {
    "api_server_count": "gateways",
    "data_parallel_size": "replicas",
    "device_ids": "devices",
    "device_memory_utilization": "gpu_memory_utilization",
    "distributed_timeout_seconds": "collective_timeout",
    "shutdown_timeout": "drain_timeout",
    "spec_model": "speculate",
}
_WITHOUT_EFFECT = {
    "Shoal has its own logs": (
        *("aggregate_engine_logging", "disable_access_log_for_endpoints", "disable_log_stats"),
        *("disable_uvicorn_access_log", "enable_log_requests", "log_level", "max_log_len"),
        *("use_tqdm_on_load", "uvicorn_log_level"),
    ),
    "it is always on": (
        *("enable_auto_tool_choice", "enable_chunked_prefill", "enable_prompt_tokens_details"),
        *("enable_reasoning", "enable_request_id_headers", "exclude_tools_when_tool_choice_none"),
    ),
    "it tunes a part of vLLM": (
        *("all2all_backend", "async_scheduling", "attention_backend", "compilation_config"),
        *("cuda_graph_sizes", "cudagraph_capture_sizes", "disable_cascade_attn"),
        *("disable_custom_all_reduce", "disable_fastapi_docs", "disable_frontend_multiprocessing"),
        *("disable_hybrid_kv_cache_manager", "enable_flashinfer_autotune"),
        *("guided_decoding_backend", "long_prefill_token_threshold", "max_cudagraph_capture_size"),
        *("max_parallel_loading_workers", "max_seq_len_to_capture", "moe_backend"),
        *("num_scheduler_steps", "optimization_level", "performance_mode"),
        *("prefix_caching_hash_algo", "safetensors_load_strategy", "stream_interval"),
        *("fully_sharded_loras", "max_cpu_loras", "mm_encoder_tp_mode", "mm_processor_cache_gb"),
        *("mm_processor_cache_type", "skip_mm_profiling", "use_v2_block_manager"),
    ),
    "Shoal always runs on Ray": ("data_parallel_backend", "distributed_executor_backend"),
    "--tp always divides the experts among its ranks": ("enable_expert_parallel",),
    "--kv-store-memory sizes the host's KV cache": ("swap_space",),
    "each step chooses how many tokens to draft": ("num_speculative_tokens", "spec_tokens"),
}
_REASONS = {name: reason for reason, names in _WITHOUT_EFFECT.items() for name in names}
# With these values, an option asks for what Shoal does anyway. With others, it is unsupported.
_USUAL_VALUES = {
    "allowed_headers": ('["*"]',),
    "allowed_methods": ('["*"]',),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": ("0",),
    "decode_context_parallel_size": ("1",),
    "generation_config": ("auto",),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "max_logprobs": (str(MAX_LOGPROBS),),
    "model_impl": ("auto", "vllm"),
    "nnodes": ("1",),
    "response_role": ("assistant",),
    "runner": ("auto", "generate", "pooling"),
    "scheduling_policy": ("fcfs", "priority"),
    "task": ("auto", "generate", "embed", "score"),
    "tokenizer_mode": ("auto", "hf"),
}
# Values that only vLLM gives to an option that both have. The checkpoint's files say as much.
_FROM_THE_CHECKPOINT = {
    "quantization": (
        *("awq", "awq_marlin", "compressed-tensors", "gptq", "gptq_marlin", "modelopt"),
        *("gguf", "modelopt_fp4", "moe_wna16", "mxfp4", "None"),
    ),
    "load_format": ("fastsafetensors", "gguf", "hf", "pt", "runai_streamer"),
}
_ADVICE = {
    name: advice
    for advice, names in {
        "edit config.json in a copy of the model": ("hf_overrides", "rope_scaling", "rope_theta"),
        "put a proxy in front": ("root_path", "ssl_certfile", "ssl_keyfile", "uds"),
        "put it in the model's folder": ("tokenizer", "tokenizer_revision"),
        "send chat_template_kwargs with each request": ("default_chat_template_kwargs",),
        "send the settings with each request": ("generation_config", "override_generation_config"),
        "set HF_TOKEN": ("hf_token",),
        "use --address": ("nnodes",),
        "use --kv-cache-tokens": ("kv_cache_memory_bytes", "num_gpu_blocks_override"),
        "use --max-images": ("limit_mm_per_prompt",),
        "use --prefill-replicas": ("kv_transfer_config",),
        "use --redundant-experts": ("enable_eplb",),
        "use --speculate, with ngram, mtp or a draft model": ("spec_method", "speculative_config"),
    }.items()
    for name in names
}
NAMES = {*_SWITCHES, *_RENAMED, *_REASONS, *_USUAL_VALUES, *_ADVICE}


@dataclass
class Translation:
    """The result of translating vLLM's options: Shoal's own, and a note for each left out."""

    options: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)


def translate(given: Mapping[str, Any]) -> Translation:
    """Values are text, as in a config file. Names that aren't vLLM's own are kept as they are."""
    result = Translation()
    for name, value in given.items():
        flag = flag_of(name)
        if switch := as_switch(name):
            name, value = switch[0], switch[1] == _is_on(value)
        if name in _PREFIX_CACHING_OFF:
            name, value = "enable_prefix_caching", not _is_on(value)
        if value in _FROM_THE_CHECKPOINT.get(name, ()):
            result.notices.append(f"{flag} {value} has no effect: the model's files decide")
        elif name not in NAMES:
            result.options[name] = value
        elif name in _RENAMED:
            result.options[_RENAMED[name]] = value
        elif name in _REASONS:
            result.notices.append(f"{flag} has no effect: {_REASONS[name]}")
        elif _is_usual(name, value, given):
            result.notices.append(f"{flag} has no effect: that is what Shoal does anyway")
        elif speculation := _speculation(name, value, given):
            result.options |= speculation
        elif (limits := _limits(name, value)) is not None:
            result.options = limits | result.options  # Shoal's own option prevails
        else:
            shown = f" {value}" * (name in _USUAL_VALUES)  # another's value may be a secret
            advice = f" ({_ADVICE[name]})" if name in _ADVICE else ""
            result.unsupported.append(flag + shown + advice)
    return result


def flag_of(name: str) -> str:
    return name if name.startswith("-") else f"--{name.replace('_', '-')}"


def as_switch(name: str) -> tuple[str, bool] | None:
    """The switch, and whether this turns it on. `no_` negates, as does disable for enable."""
    plain = name.removeprefix("no_")
    verb, _, noun = plain.partition("_")
    if plain in _SWITCHES:
        return plain, plain == name
    if (opposite := f"{_OPPOSITES.get(verb)}_{noun}") in _SWITCHES:
        return opposite, plain != name
    return None


def _is_on(value: Any) -> bool:
    return str(value).lower() not in ("false", "no", "off", "0")


def _is_usual(name: str, value: Any, given: Mapping[str, Any]) -> bool:
    if name in _SWITCHES:
        return not value
    if name == "tokenizer":
        return bool(value == given.get("model"))
    if name == "tokenizer_revision":
        return bool(value == given.get("revision", "main"))
    return value in _USUAL_VALUES.get(name, ())


def _limits(name: str, value: Any) -> dict[str, Any] | None:
    """On adapters and images. Shoal takes no video or audio, whatever their limits are."""
    if name == "enable_lora":
        return {"max_loras": USUAL_LORA_SLOTS}
    if name == "language_model_only":
        return {"max_images": 0}
    if name != "limit_mm_per_prompt":
        return None
    try:
        limits = json.loads(value)
    except ValueError:  # as older versions took it
        limits = dict(pair.partition("=")[::2] for pair in value.split(","))
    match limits:
        case {"image": {"count": count}} | {"image": count}:
            return {"max_images": count}
        case {}:
            return {}
    return None


def _speculation(name: str, value: Any, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Its other settings change only the speed, since a draft never changes an answer here."""
    if name == "spec_method":
        settings = {"method": value, "model": given.get("spec_model")}
    elif name == "speculative_config":
        try:
            settings = json.loads(value)
        except ValueError:
            return None
    else:
        return None
    match settings:
        case {"method": "ngram"} | {"model": "ngram" | "[ngram]"}:
            return {"speculate": "ngram"}
        case {"method": str(method)} if method.endswith("mtp") and not settings.get("model"):
            return {"speculate": "mtp"}
        case {"model": str(model)} if settings.get("method", "draft_model") == "draft_model":
            revision = settings.get("revision")
            return {"speculate": model} | ({"draft_revision": revision} if revision else {})
    return None
