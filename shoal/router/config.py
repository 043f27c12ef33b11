"""The gateway's settings. A field that is named as a serve option has that option's meaning."""

from dataclasses import dataclass, field

from shoal.config import EngineConfig


@dataclass(frozen=True)
class HttpConfig:
    """Where the endpoint listens, who may call it, and what it logs."""

    host: str
    port: int
    gateways: int
    api_key: str | None = field(repr=False)
    enable_admin: bool
    allowed_origins: tuple[str, ...]
    allowed_media_domains: tuple[str, ...]
    request_log: str | None
    log_prompts: bool
    otlp_traces_endpoint: str | None
    response_store_memory: int
    response_store_seconds: float


@dataclass(frozen=True)
class RoutingConfig:
    """Which replicas take a model's requests, and what happens when one is lost."""

    policy: str
    revision: str | None
    min_replicas: int
    min_prefill_replicas: int
    prefill_threshold: int
    max_queue: int
    max_retries: int
    heartbeat_timeout: float
    failover_timeout: float
    drain_timeout: float
    enable_admin: bool


@dataclass(frozen=True)
class ServedModelConfig:
    """What a gateway needs to serve one model."""

    name: str  # in the API
    pool: str  # under which its replicas are registered
    engine: EngineConfig  # for the tokenizer and the chat template
    routing: RoutingConfig
