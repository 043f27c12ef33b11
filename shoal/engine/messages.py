"""What goes into the engine and what comes out: plain data, with every default resolved."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.models.pooling import Pooling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen."""

    seed: int = 0  # below 2**64
    choice: int = 0  # which of a prompt's n answers this is
    temperature: float = 0  # 0 for greedy
    top_k: int = 0  # 0 for all
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    vocabulary: int | None = None  # ids from here up only pad the embedding, and are never chosen

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty

    @property
    def is_penalised(self) -> bool:
        return self.penalties != (1, 0, 0)


@dataclass(frozen=True)
class Grammar:
    """What a structured answer must match."""

    lark: str
    end_ids: tuple[int, ...]  # the tokens that may follow a whole match


@dataclass(frozen=True)
class ThinkingBudget:
    """How long an answer's reasoning may be, and the tags that mark it."""

    tokens: int
    opening: bytes  # empty if the prompt has opened it
    closing: bytes
    closing_ids: list[int]  # which are forced when the budget is spent
    spellings: dict[int, bytes]  # of each token that is blank, or may hold a part of a tag


@dataclass(frozen=True)
class Image:
    """What the vision encoder takes at once: a picture, or one tile of it."""

    start: int  # the prompt's tokens from here to `end` stand for it
    end: int
    digest: bytes  # of its size and pixels
    height: int
    width: int
    pixels: bytes = field(repr=False)  # [height, width, 3] in uint8: resized, but not normalised


@dataclass(frozen=True)
class LoraRequest:
    """A LoRA adapter, with all that any replica needs to load it."""

    name: str
    path: str  # its folder, or its name on the Hub
    digest: str  # of its files


@dataclass(frozen=True)
class Request:
    """One answer to one prompt. It has been validated, and the engine trusts it."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_token_ids: frozenset[int] = frozenset()
    # For each of these, None, or how many of the likeliest tokens to list at each position.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    origin: str = ""  # the same for a prompt's n answers, which fork from one another
    salt: str = ""  # it shares pages only with requests that have the same
    answered: list[int] = field(default_factory=list)  # by another engine; they count as ours
    grammar: Grammar | None = None
    group: str = ""  # the same for all answers of one client's request; by default, `origin`
    min_tokens: int = 0  # that come before any of `stop_token_ids`
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = field(default_factory=list)  # no answer holds one of these runs
    thinking_budget: ThinkingBudget | None = None
    pools: bool = False  # if so, its answer is the prompt's embedding or score, and has no tokens
    token_types: bytes = b""  # for an encoder, one for each token
    weight_version: int | None = None  # that must answer it; None for whichever is loaded
    images: tuple[Image, ...] = ()  # in the prompt's order
    lora: LoraRequest | None = None
    priority: int = 0  # lower runs first
    stream_key: str = ""  # of a resumable stream's answer: the same each time that it is sent

    @property
    def image_digests(self) -> dict[int, bytes]:
        """By the position of each one's first token."""
        return {image.start: image.digest for image in self.images}

    @property
    def pixel_bytes(self) -> int:
        return sum(len(image.pixels) for image in self.images)

    @property
    def lora_digest(self) -> str:
        return self.lora.digest if self.lora else ""


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own log-probabilities, before any bias, penalty or temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first
    rank: int | None = field(
        default=None, compare=False
    )  # of a prompt's token; the likeliest has 1


@dataclass(frozen=True)
class Timing:
    """The seconds that a replica spent on a request before its first token, in that order."""

    remote_prefill: float = 0  # on a prefill replica
    transfer: float = 0  # of its pages. After a remote prefill, of those that were still to come
    queue: float = 0
    prefill: float = 0
    prefill_replica: str = ""  # its id


@dataclass
class Update:
    """What is new for a request since its last update."""

    request_id: str
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # from the second token on
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_refusal: bool = False  # whether the error is the request's fault, not the engine's
    pooled: bytes = b""  # in fp32
    is_outdated: bool = False  # whether the error is that its version of the weights is gone
    # With its first token on this replica, or with its embedding.
    timing: Timing | None = field(default=None, compare=False)

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(frozen=True)
class Limits:
    """What a request must fit, for an engine to run it."""

    vocab_size: int
    max_model_len: int
    tasks: tuple[str, ...] = ("generate",)
    pooling: Pooling | None = None
    takes_images: bool = False
    max_loras: int = 0
    loras: tuple[LoraRequest, ...] = ()  # those of lora_modules

    def allow(self, request: Request) -> bool:
        """In a rolling update, another replica's limits may have let it in."""
        if (request.images and not self.takes_images) or (request.lora and not self.max_loras):
            return False
        return len(request.prompt) + request.max_tokens <= self.max_model_len


@dataclass(frozen=True)
class Stats:
    """An engine's load now, and its counts since it started."""

    running: int = 0
    waiting: int = 0
    served: int = 0
    preemptions: int = 0
    kv_pages_used: int = 0
    kv_pages_total: int = 0
    is_short_of_pages: bool = False  # whether that is why some wait
    kv_pages_fetched: int = 0  # from other replicas, and from the cold tier
    steps: int = 0
    guessed_tokens: int = 0  # draft tokens
    accepted_tokens: int = 0  # of those
    finished: int = 0  # of those served, the ones that neither failed nor were aborted
    errors: dict[str, int] = field(default_factory=dict)  # requests that failed, by kind
    weight_version: int = 0  # one more with each update
    encoded_images: int = 0  # each tile counts, and none whose embeddings or pages were cached
    loras: tuple[str, ...] = ()  # the digests of the adapters on the device


@dataclass(frozen=True)
class LayerLoad:
    """One layer's load. The last two fields are over recent traffic, and are 1 if it is even."""

    layer: int
    tokens: list[int]  # that each expert has been given, since the start
    balance_loss: float  # experts * the sum of (share of choices * mean probability)
    imbalance: float  # the busiest actor's load over the mean, as the experts are placed now


@dataclass(frozen=True)
class ExpertLoad:
    """Where a mixture of experts has routed its tokens."""

    layers: list[LayerLoad]
    moves: int  # of one expert of one layer, since the start


@dataclass(frozen=True)
class StartupCheck:
    """What a worker found, when it checked its kernels at start."""

    verdict: Literal["passed", "fell back", "skipped"] = "skipped"
    # By operation: "triton", "absorbed" or "reference". For "graphs", "eager".
    fallbacks: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by operation: what first went wrong
    checks: int = 0
    is_cached: bool = False
    tuned_tiles: int = 0  # that took the place of the usual ones


@dataclass(frozen=True)
class WorkerInfo:
    """What `/status` and `LLM.members` say of a worker."""

    name: str
    pid: int
    node: str  # Ray's id for it
    device: str  # with its number on the host, where that is known
    kernels: str
    collectives: str
    weight_bytes: int
    kv_pool_bytes: int
    log: str | None  # the file that its errors go to
    startup_check: StartupCheck = field(default_factory=StartupCheck)
