"""Every option, defined once. Each is a flag, a key in a config file and an `LLM` keyword."""

import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from shoal.errors import ShoalError
from shoal.io.text_files import read_text

# vLLM's names for options that mean the same here.
ALIASES = {"tensor_parallel_size": "tp", "pipeline_parallel_size": "pp", "block_size": "page_size"}
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
    "float": "float32",
    "fp32": "float32",
}
_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM
USUAL_LORA_SLOTS = 8
MOST_LORA_NAME = 200  # characters
_JINJA = re.compile(r"\{[{%]")
_JSON_LIST = re.compile(r'\[\s*["\]]')  # as vLLM takes one. An IPv6 address has a bracket too
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?")
# These belong to the endpoint, so its models can't differ in them.
_ENDPOINT_OPTIONS = {
    "host",
    "port",
    "address",
    "gateways",
    "devices",
    "drain_timeout",
    "api_key",
    "enable_admin",
    "allowed_origins",
    "allowed_media_domains",
    "request_log",
    "log_prompts",
    "otlp_traces_endpoint",
    "response_store_memory",
    "response_store_seconds",
}


def host_and_port(entry: str) -> tuple[str | None, int | None]:
    """Of an entry of `allowed_media_domains`, as the client that fetches images spells them."""
    from yarl import URL

    with suppress(ValueError):
        if _HOST.fullmatch(entry):
            url = URL(f"//{entry}")
            return url.raw_host, url.explicit_port
    form = "give each as HOST or HOST:PORT, with no scheme, path or wildcard"
    raise ValueError(f"{entry!r} is not a host; {form}")


def _checked_host(entry: str) -> str:
    host_and_port(entry)
    return entry


def _split_at_commas(given: object) -> object:
    """A text, or several from a flag that is repeated. Each may be a JSON list instead."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
        return given
    lists = (json.loads(t) if _JSON_LIST.match(t) else t.replace(",", " ").split() for t in texts)
    return [entry for each in lists for entry in each]


Hosts = Annotated[
    tuple[Annotated[str, AfterValidator(_checked_host)], ...],
    BeforeValidator(_split_at_commas),
    Field(description="The hosts that images may be fetched from, with commas between."),
]
Served = TypeVar("Served", bound="ServeConfig")
Seconds = Annotated[float, Field(ge=0, le=86_400)]
CallFormatName = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
    "functionary",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "kimi_k2",
    "llama3_json",
    "minimax",
    "minimax_m2",
    "mistral",
    "mistral_v11",
    "nemotron_json",
    "openai",
    "qwen3_coder",
    "seed_oss",
]
ThoughtFormatName = Literal[
    "auto",
    "none",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "granite",
    "granite_v33",
    "kimi_k2",
    "minimax_m2",
    "mistral",
    "openai_gptoss",
    "qwen3",
    "seed_oss",
]


class EngineConfig(BaseModel):
    """The options of one engine, which `LLM`, `shoal serve` and `shoal batch` all take."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(min_length=1, description="A Hugging Face name, a folder or a GGUF file.")
    revision: str | None = Field(
        None, min_length=1, description="The model's branch, tag or commit. By default, main."
    )
    download_dir: str | None = Field(
        None, min_length=1, description="Where models are cached. By default, Hugging Face's cache."
    )
    tp: Annotated[int, Field(ge=1, le=1024)] = Field(1, description="Tensor-parallel ranks.")
    pp: Annotated[int, Field(ge=1, le=256)] = Field(
        1, description="Pipeline stages, each with tp ranks and a run of the layers."
    )
    pp_layers: tuple[PositiveInt, ...] | None = Field(
        None, description="Each stage's layers, such as 16,14. By default, the work is even."
    )
    dp_attention: bool = Field(
        False, description="Each rank attends to its own requests only. They share the experts."
    )
    ep: Annotated[int, Field(ge=0, le=1024)] = Field(
        0, description="Expert actors, beside the ranks. With 0, the ranks hold the experts."
    )
    redundant_experts: NonNegativeInt = Field(
        0, description="Spare slots in each layer. With any, busy experts are copied and moved."
    )
    collective_timeout: Annotated[float, Field(gt=0, le=86_400)] = Field(
        120, description="The seconds that one actor may keep the others waiting."
    )
    device: str = Field("auto", description="Where the model runs, such as cpu, nvidia or amd.")
    devices: tuple[NonNegativeInt, ...] | None = Field(
        None, description="The GPUs of this host to use, such as 2,3. By default, any."
    )
    kernels: Literal["auto", "reference", "cpu", "triton"] = Field(
        "auto", description="The kernel set. Only 'auto' falls back to 'reference'."
    )
    cpu_isa: str = Field(
        "auto", description="The C++ kernels' instruction set, such as avx2. By default, the best."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="How weights are held. 'auto' keeps the checkpoint's type."
    )
    quantization: Literal["int8", "int4", "fp8", "w8a8"] | None = Field(
        None, description="Round the weights at load: int8, int4, fp8 or w8a8."
    )
    input_scales: bool = Field(
        False, description="With quantization: scale up small columns first, which loses less."
    )
    int8_compute: bool | None = Field(
        None,
        description="On a CPU, let int4 and int8 weights take int8 activations, and round the LM "
        "head to int8. By default, on for what Shoal itself quantises to int4 or int8.",
    )
    kv_cache: Literal["paged", "static"] = Field(
        "paged", description="The cache strategy: paged or static."
    )
    kv_cache_dtype: Literal["auto", "float16", "fp8", "int8"] = Field(
        "auto", description="How keys and values are held: auto (16 bits), float16, fp8 or int8."
    )
    enable_prefix_caching: bool = Field(
        True, description="Reuse the KV pages of a prefix that has been seen. On by default."
    )
    kv_cache_tokens: PositiveInt | None = Field(
        None, description="The KV pool's size. By default, set from the free memory."
    )
    page_size: Annotated[int, Field(ge=1, le=1024)] = Field(16, description="Tokens in a KV page.")
    max_model_len: Annotated[int, Field(ge=2)] | None = Field(
        None, description="The longest prompt plus answer. By default, the model's."
    )
    max_num_seqs: Annotated[int, Field(ge=1, le=4096)] | None = Field(
        None, description="The most sequences at once. By default 64 on a CPU, 256 on a GPU."
    )
    max_num_batched_tokens: Annotated[int, Field(ge=1, le=1 << 20)] | None = Field(
        None, description="The most tokens in a step. By default 192 on a CPU, 4096 on a GPU."
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = Field(
        0.9, description="The share of a GPU's memory to use. No effect on a CPU."
    )
    speculate: str | None = Field(
        None, min_length=1, description="Speculative decoding: 'ngram', 'mtp' or a draft model."
    )
    draft_revision: str | None = Field(
        None, min_length=1, description="The draft model's branch, tag or commit."
    )
    seed: int | None = Field(
        None, description="Seeds the requests that have no seed, in the order that they come."
    )
    exact: bool = Field(False, description="Use only kernels that no batch can affect.")
    enforce_eager: bool = Field(
        False, description="On a GPU, use no CUDA graphs, and finish each step before the next."
    )
    tuning_seconds: Annotated[float, Field(ge=0, le=1200)] = Field(
        60, description="How long a first start on a GPU may search for faster tiles."
    )
    max_images: Annotated[int, Field(ge=0, le=1024)] = Field(
        16, description="The most images in a prompt. With 0, the vision encoder isn't loaded."
    )
    mm_processor_kwargs: dict[str, Any] = Field(
        {}, description="Settings for the image processor, such as max_pixels, over the model's."
    )
    lora_modules: dict[str, str] = Field(
        {}, description="A LoRA adapter to serve, as NAME=PATH. It may be given many times."
    )
    max_loras: Annotated[int, Field(ge=0, le=256)] | None = Field(
        None, description="The adapters on the device at once. By default 8, with lora_modules."
    )
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] | None = Field(
        None, description="The highest rank. By default 16, or the highest in lora_modules."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        "auto", description="'dummy' makes up random weights, for timing."
    )
    trust_remote_code: bool = Field(
        False, description="Run the tokenizer code that the model brings."
    )
    threads: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="Threads for the C++ kernels. By default, a share of the physical cores."
    )
    chat_template: str | None = Field(
        None, repr=False, description="A Jinja chat template, or its file, in place of the model's."
    )
    tool_call_parser: CallFormatName = Field(
        "auto", description="How the model writes tool calls. By default, found from its template."
    )
    reasoning_parser: ThoughtFormatName = Field(
        "auto", description="How it marks its reasoning, likewise. 'none' leaves that in the text."
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate options from any source. Keys may use dashes, or vLLM's names."""
        try:
            return cls.model_validate({canonical_name(k): value for k, value in options.items()})
        except ValidationError as error:
            raise ShoalError("; ".join(cls._explain(error.errors()))) from None

    @classmethod
    def problems(cls, options: Mapping[str, Any]) -> list[str]:
        """With those that are given. The keys are field names."""
        try:
            cls.model_validate(options)
        except ValidationError as error:
            return cls._explain([each for each in error.errors() if each["type"] != "missing"])
        return []

    @classmethod
    def _explain(cls, errors: list[ErrorDetails]) -> list[str]:
        """A phrase for each option, the unknown ones first."""
        phrases: dict[str, str] = {}
        for error in sorted(errors, key=lambda error: error["type"] != "extra_forbidden"):
            key, reason = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
            reason = "must be given" if error["type"] == "missing" else reason
            if error["type"] == "extra_forbidden":
                close = difflib.get_close_matches(key, [*cls.model_fields, "models"], n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                phrases[key] = f"unknown option {key!r}{hint}"
            phrases.setdefault(key, f"option {key}: {reason}")
        return list(phrases.values())

    @property
    def members(self) -> int:
        """The actors that one copy of the model runs on."""
        return self.tp * self.pp + self.ep

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in ("ngram", "mtp") else self.speculate

    @property
    def lora_slot_count(self) -> int:
        """The adapters that the device has room for."""
        usual = USUAL_LORA_SLOTS if self.lora_modules else 0
        return usual if self.max_loras is None else self.max_loras

    @property
    def has_weights(self) -> bool:
        return self.load_format != "dummy"

    @field_validator("dtype", mode="before")
    @classmethod
    def _accept_short_names(cls, dtype: object) -> object:
        name = str(dtype).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _accept_vllms_names(cls, dtype: object) -> object:
        return "fp8" if dtype == "fp8_e4m3" else dtype

    @field_validator("max_model_len", "max_num_batched_tokens", "kv_cache_tokens", mode="before")
    @classmethod
    def _accept_a_multiple(cls, count: object, info: ValidationInfo) -> object:
        """4k is 4,000 and 4K is 4,096. vLLM's -1 and auto are the default length."""
        if info.field_name == "max_model_len" and str(count).lower() in ("-1", "auto"):
            return None
        match = _COUNT.fullmatch(str(count))
        return int(Decimal(match[1]) * _MULTIPLES[match[2]]) if match else count

    @field_validator("download_dir", mode="before")
    @classmethod
    def _accept_a_path(cls, folder: object) -> object:
        return os.fspath(folder) if isinstance(folder, os.PathLike) else folder

    @field_validator("mm_processor_kwargs", mode="before")
    @classmethod
    def _accept_json(cls, given: object) -> object:
        """Its keys depend on the model, so they are checked once that is found."""
        try:
            return json.loads(given) if isinstance(given, str) else {} if given is None else given
        except ValueError as error:
            raise ValueError(f"is not valid JSON: {error}") from None

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _accept_pairs_or_json(cls, given: object) -> object:
        """Flags give NAME=PATH, or as in vLLM a JSON object with a name and a path."""
        if not isinstance(given, Mapping | str | list | tuple):
            return given
        entries = [given] if isinstance(given, str) else given
        pairs = given.items() if isinstance(given, Mapping) else map(_name_and_path, entries)
        modules: dict[object, object] = {}
        for name, path in pairs:
            if name in modules:
                raise ValueError(f"{name!r} is given twice")
            if not (name and path) or len(str(name)) > MOST_LORA_NAME:
                raise ValueError(f"each needs a path, and a name of 1 to {MOST_LORA_NAME} letters")
            modules[name] = os.fspath(path) if isinstance(path, os.PathLike) else path
        return modules

    @field_validator("max_loras")
    @classmethod
    def _leave_room_for_the_modules(cls, count: int | None, info: ValidationInfo) -> int | None:
        if count == 0 and info.data.get("lora_modules"):
            raise ValueError("must be at least 1, with lora_modules")
        return count

    @field_validator("chat_template")
    @classmethod
    def _read_a_named_template(cls, given: str | None) -> str | None:
        """At once, since the file may not be on the nodes that use it."""
        if given is None or _JINJA.search(given):
            return given
        try:
            template = read_text(Path(given).expanduser())
        except ShoalError as error:
            raise ValueError(error) from None
        if not _JINJA.search(template):
            raise ValueError(f"{given} is not a Jinja template")
        return template

    @field_validator("devices", "pp_layers", mode="before")
    @classmethod
    def _accept_commas(cls, numbers: object) -> object:
        return str(numbers).split(",") if isinstance(numbers, str | int) else numbers

    @field_validator("devices")
    @classmethod
    def _refuse_repeats(cls, devices: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if devices and len(set(devices)) < len(devices):
            raise ValueError("a device is named twice")
        return devices


class ReplicaRange(NamedTuple):
    """The bounds on a model's replicas. If they differ, it autoscales."""

    least: int
    most: int


class ServeConfig(EngineConfig):
    """The options of `shoal serve`. `shoal.cluster.app` gives each part its share of them."""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: Annotated[int, Field(ge=1, le=65535)] = Field(8000, description="The port to listen on.")
    replicas: ReplicaRange = Field(
        "1",
        validate_default=True,
        description="Copies of the model behind the endpoint: N, or MIN:MAX to autoscale.",
    )
    prefill_replicas: ReplicaRange | None = Field(
        None, description="Further copies, which only prefill long prompts: N, or MIN:MAX."
    )
    prefill_threshold: PositiveInt = Field(
        256, description="The uncached tokens from which a prompt goes to a prefill replica."
    )
    scale_up_delay: Seconds = Field(10, description="The seconds of excess work that add replicas.")
    scale_down_delay: Seconds = Field(300, description="The seconds of slack that remove some.")
    gateways: Annotated[int, Field(ge=1, le=256)] = Field(
        1, description="Processes that speak HTTP, tokenise and route."
    )
    routing: Literal["first_token", "least_loaded", "round_robin"] = Field(
        "first_token", description="first_token, least_loaded or round_robin."
    )
    max_queue: NonNegativeInt = Field(
        1024, description="The sequences that may wait for each replica. Past that, a 429."
    )
    kv_store_memory: ByteSize = Field(
        "1GiB",
        validate_default=True,
        description="Host memory for evicted and travelling KV pages. With 0, none travel.",
    )
    kv_fetch: Literal["auto", "always"] = Field(
        "auto", description="'auto' fetches pages only if computing them would take longer."
    )
    stall_timeout: Annotated[Seconds, Field(ge=2)] = Field(
        10, description="The seconds without progress after which a replica is given up."
    )
    heartbeat_timeout: Annotated[Seconds, Field(ge=1)] = Field(
        3, description="The seconds of silence after which a process is taken to be frozen."
    )
    failover_timeout: Seconds = Field(
        600, description="The seconds that a request waits while no replica is ready."
    )
    max_retries: Annotated[int, Field(ge=0, le=100)] = Field(
        2, description="How many lost replicas a request may outlive."
    )
    drain_timeout: Seconds = Field(
        30, description="The seconds that open requests have to finish, at SIGTERM or an update."
    )
    address: str | None = Field(
        None, description="A Ray cluster to join. By default, Shoal starts its own."
    )
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="Require this bearer token (SHOAL_API_KEY)."
    )
    enable_admin: bool = Field(False, description="Let clients replace weights and adapters.")
    allowed_origins: tuple[str, ...] = Field(
        (), description="The web origins that may call the API, with commas between, or *."
    )
    allowed_media_domains: Hosts = ()
    request_log: str | None = Field(
        None, min_length=1, description="A file to append each request's log line to."
    )
    log_prompts: bool = Field(False, description="Put each request's body in its log line.")
    otlp_traces_endpoint: str | None = Field(
        None, description="An OpenTelemetry collector, which is sent a trace of each request."
    )
    response_store_memory: ByteSize = Field(
        "256MiB",
        validate_default=True,
        description="Memory on Ray's head for the Responses API's stored responses. 0 stores none.",
    )
    response_store_seconds: Annotated[float, Field(gt=0, le=30 * 86_400)] = Field(
        86_400, description="How long a stored response is kept."
    )
    served_model_name: str | None = Field(
        None, description="The model's name in the API. By default, MODEL as given."
    )

    @model_validator(mode="after")
    def _wait_as_long_for_silence(self) -> Self:
        """Whoever sets only `stall_timeout` may have a network that drops out for that long."""
        if self.model_fields_set & {"stall_timeout", "heartbeat_timeout"} == {"stall_timeout"}:
            vars(self)["heartbeat_timeout"] = self.stall_timeout  # the model refuses assignment
        return self

    @classmethod
    def parse_all(cls, options: Mapping[str, Any]) -> list[Self]:
        """One for each of the endpoint's models. An entry of `models` overrides the other keys."""
        shared = {canonical_name(key): value for key, value in options.items()}
        if (entries := shared.pop("models", None)) is None:
            return _with_distinct_names([cls.parse(shared)])
        if not entries or not isinstance(entries, list):
            raise ShoalError("option models: must be a list, with an entry for each model")
        for key in ("model", "served_model_name"):
            if key in shared:
                raise ShoalError(f"option {key}: can't stand beside models; put it in an entry")
        configs: dict[str, Self] = {}
        for number, entry in enumerate(entries, 1):
            own = entry if isinstance(entry, Mapping) else {"model": entry}
            own = {canonical_name(key): value for key, value in own.items()}
            try:
                for key in own.keys() & _ENDPOINT_OPTIONS:
                    raise ShoalError(f"option {key}: is the same for all, so goes outside models")
                config = cls.parse(shared | own)
                if configs.setdefault(config.public_name, config) is not config:
                    raise ShoalError(f"{config.public_name} is taken; set its served_model_name")
            except ShoalError as error:
                raise ShoalError(f"entry {number} of models: {error}") from None
        return _with_distinct_names(list(configs.values()))

    @property
    def engine(self) -> EngineConfig:
        """The engine's options alone."""
        return EngineConfig.model_construct(**self.model_dump(include={*EngineConfig.model_fields}))

    @property
    def public_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    @field_validator("replicas", "prefill_replicas", mode="before")
    @classmethod
    def _accept_a_count_or_a_range(
        cls, replicas: object, info: ValidationInfo
    ) -> ReplicaRange | None:
        if info.field_name == "prefill_replicas" and replicas in (None, 0, "0"):
            return None
        ends = replicas if isinstance(replicas, tuple | list) else str(replicas).split(":")
        counts = [int(end) for end in ends if str(end).strip().isdecimal()]
        if not 1 <= len(counts) == len(ends) <= 2 or not 1 <= counts[0] <= counts[-1] <= 1024:
            raise ValueError("must be N or MIN:MAX, from 1 to 1024, with MIN no more than MAX")
        return ReplicaRange(counts[0], counts[-1])

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _accept_commas_or_json(cls, origins: object) -> object:
        return _split_at_commas(origins)

    @field_validator("allowed_origins")
    @classmethod
    def _spell_as_browsers_do(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.rstrip("/").lower() for origin in origins)
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z-]+://[^/*]+", origin):
                raise ValueError(f"{origin!r} is not * or an origin such as https://example.com")
        return origins

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _require_a_collector(cls, given: str | None) -> str | None:
        if given is None:
            return None
        url = given if "://" in given else f"grpc://{given}"
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname and parts.scheme in ("grpc", "http", "https") and parts.port != 0:
                return url
        raise ValueError("must be a URL such as grpc://HOST:4317 or http://HOST:4318/v1/traces")

    @field_validator("kv_store_memory")
    @classmethod
    def _refuse_a_missing_unit(cls, size: ByteSize) -> ByteSize:
        if size < 0 or 0 < size < 1 << 20:
            raise ValueError("must be 0, or at least 1MiB. Give a unit, as in 4GiB")
        return size


def _with_distinct_names(configs: list[Served]) -> list[Served]:
    """A request's `model` must choose one model or one adapter."""
    names = Counter(name for each in configs for name in (each.public_name, *each.lora_modules))
    for name in (name for name, count in names.items() if count > 1):
        raise ShoalError(f"option lora_modules: {name!r} is another adapter's name, or a model's")
    return configs


def _name_and_path(entry: object) -> tuple[object, object]:
    match json.loads(entry) if isinstance(entry, str) and entry.startswith("{") else entry:
        case {"name": name, "path": path}:
            return name, path
        case str(text) if "=" in text:
            name, _, path = text.partition("=")
            return name, path
    raise ValueError(f"{entry!r} is not NAME=PATH")


def key_from_environment() -> str | None:
    """A Secret made from a file often ends in a newline, which no client could send."""
    return os.environ.get("SHOAL_API_KEY", "").strip() or None


def canonical_name(key: object) -> str:
    name = str(key).replace("-", "_")
    return ALIASES.get(name, name)
