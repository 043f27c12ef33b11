"""The Python interface: a model with no server, and on one device with no Ray either."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias, cast, overload

import torch
from torch import Tensor

from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import ExpertLoad, FinishReason, LoraRequest, Stats, TokenLogprob
from shoal.engine.weight_updater import WeightSource
from shoal.errors import RequestError, ShoalError
from shoal.frontend.chat.chat import Chat, Reply
from shoal.frontend.chat.request import ChatRequest, Message
from shoal.frontend.input_processor import InputProcessor, Prompt
from shoal.frontend.llm_engine import LLMEngine
from shoal.frontend.output_state import OutputState, with_lora
from shoal.frontend.pooling import PoolingParams, PoolingProcessor
from shoal.frontend.sampling_params import SamplingParams, validate
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.architecture import Architecture
from shoal.models.hooks import Hooks
from shoal.models.hub import model_folder, pin_revisions
from shoal.models.loading.checkpoint import Progress
from shoal.models.pooling import Task
from shoal.terminal import progress_bar

if TYPE_CHECKING:
    from shoal.cluster.remote_engine import RemoteEngine

AnyEngine: TypeAlias = "Engine | RemoteEngine"
Conversation = Sequence[Message]
Loras = str | Sequence[str | None] | None


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks its client to make."""

    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Result:
    """One generated answer. `text`, `token_ids` and `logprobs` cover the new tokens only."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob]
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprob]  # from the prompt's second token on
    cached_tokens: int
    # Of a chat, whose `text` is then without them.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    weight_version: int = 0  # as `LLM.update_weights` returned it


class LLM:
    """Runs a model from Python. `options` are those of `shoal.config.EngineConfig`.

    Threads may share one, and their calls take turns. To batch prompts, pass them in one call.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.config = pin_revisions(EngineConfig.parse(options | {"model": os.fspath(model)}))
        self.folder = model_folder(self.config, weights=False)
        self.model_config = Architecture.read(self.folder).config
        tokenizer = Tokenizer.load(self.folder, self.config.trust_remote_code)
        with progress_bar("Loading weights") as progress:
            engine = _start_engine(self.config, progress)
        self._engine: AnyEngine | None = engine
        self._processor = InputProcessor(self.folder, tokenizer, engine.limits, self.config.seed)
        self._chat = Chat(self._processor, self.config)
        self.members = engine.workers  # the workers: ranks, then expert actors
        self.max_model_len = engine.limits.max_model_len
        self._llm_engine: LLMEngine | None = LLMEngine(engine, self._processor.compiler)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora: Loras = None,
    ) -> list[Result]:
        """Continue each prompt. Results are in order, with a prompt's `n` answers side by side.

        `lora` is a name in `lora_modules`, or a list with a name or None for each prompt.
        """
        batch, processor, answers = _as_batch(prompts), self._processor, []
        loras = self._loras(lora, len(batch))
        for prompt, settings, own in zip(batch, _one_each(params, len(batch)), loras, strict=True):
            opened = processor.open_answers(processor.encode(prompt, settings), settings)
            answers += with_lora(opened, own)
        self._open_llm_engine().finish(answers)
        return list(map(_result, answers))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora: Loras = None,
    ) -> list[Result]:
        """Reply to a conversation, or to each in a list of them. Keywords are as over HTTP.

        `lora` is as for `generate`.
        """
        if not isinstance(messages, list | tuple):
            raise RequestError("messages", "must be a list of messages, or a list of such lists")
        is_batch = messages and not isinstance(messages[0], Mapping | str)
        batch = cast(Sequence[Conversation], messages if is_batch else [messages])
        replies, loras = [], self._loras(lora, len(batch))
        for each, settings, own in zip(batch, _one_each(params, len(batch)), loras, strict=True):
            request = ChatRequest.read(
                each, tools, tool_choice, chat_template_kwargs=chat_template_kwargs
            )
            replies += (opened_replies := self._chat.open_replies(request, settings))
            with_lora([reply.answer for reply in opened_replies], own)
        self._open_llm_engine().finish([reply.answer for reply in replies])
        return list(map(_chat_result, replies))

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        lora: str | None = None,
    ) -> Generator[str, None, None]:
        """One answer to a prompt or a conversation, as it is written, with any reasoning."""
        params = params or SamplingParams()
        if params.n > 1:
            raise RequestError("n", "a stream carries one answer")
        if len(prompt) and isinstance(prompt[0], Mapping):
            [reply] = self._chat.open_replies(ChatRequest.read(prompt), params)
            answers = [reply.answer]
        else:
            tokens = self._processor.encode(cast(Prompt, prompt), params)
            answers = self._processor.open_answers(tokens, params)
        return self._open_llm_engine().stream(with_lora(answers, *self._loras(lora, 1))[0])

    def embed(
        self, texts: Prompt | Sequence[Prompt], *, lora: str | None = None, **settings: Any
    ) -> Tensor:
        """Float32 embeddings, [len(texts), width]. `settings` are those of `PoolingParams`."""
        processor = self._pooling_processor("embed", settings)
        answers = processor.open_embeddings(_as_batch(texts))
        self._open_llm_engine().finish(with_lora(answers, *self._loras(lora, 1)))
        return torch.from_numpy(processor.embeddings(answers))

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        lora: str | None = None,
        **settings: Any,
    ) -> list[float]:
        """A cross-encoder's score for each document. `settings` are as for `embed`."""
        processor = self._pooling_processor("score", settings)
        answers = processor.open_scores(
            query, [documents] if isinstance(documents, str) else documents
        )
        self._open_llm_engine().finish(with_lora(answers, *self._loras(lora, 1)))
        return processor.scores(answers)

    @overload
    def logits(self, prompts: Prompt, *, lora: Loras = None) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def logits(self, prompts: Sequence[Prompt], *, lora: Loras = None) -> list[Tensor]: ...
    def logits(
        self, prompts: Prompt | Sequence[Prompt], *, lora: Loras = None
    ) -> Tensor | list[Tensor]:
        """Float32 logits, [tokens, vocabulary], for a prompt or for each in a list of them."""
        self._processor.check_task("generate")
        encoded = [self._processor.encode(prompt) for prompt in _as_batch(prompts)]
        pairs = zip(encoded, self._loras(lora, len(encoded)), strict=True)
        with self._open_llm_engine().idle():
            results = [self._open_engine().logits(tokens, lora=own) for tokens, own in pairs]
        return results[0] if _is_one_prompt(prompts) else results

    @property
    def hooks(self) -> Hooks:
        return self._open_engine().hooks

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def update_weights(self, source: WeightSource) -> int:
        """Swap in a folder's weights, or (Hugging Face name, tensor) pairs, and return the version.

        A bad source raises `ShoalError`, and changes nothing. A stream that has begun can't go on.
        """
        with self._open_llm_engine().idle():
            return self._open_engine().update_weights(source)

    def reset_cache(self) -> None:
        with self._open_llm_engine().idle():
            self._open_engine().reset_cache()

    def stats(self) -> Stats:
        return self._open_engine().stats()

    def expert_load(self) -> ExpertLoad | None:
        """Where a mixture of experts has routed its tokens. None for a dense model."""
        engine = self._open_llm_engine()
        with nullcontext() if engine.is_locked_here else engine.locked():
            return self._open_engine().expert_load()

    def close(self) -> None:
        """Free the weights, the cache, the threads and any actors."""
        if self._engine and not isinstance(self._engine, Engine):
            self._engine.close()
        self._engine = self._llm_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loras(self, given: Loras, count: int) -> list[LoraRequest | None]:
        names = given if isinstance(given, list | tuple) else [given] * count
        if len(names) != count:
            raise RequestError("lora", f"got {len(names)} for {count} prompts")
        return [None if name is None else self._processor.lora(name) for name in names]

    def _pooling_processor(self, task: Task, settings: dict[str, Any]) -> PoolingProcessor:
        for name in settings.keys() - PoolingParams.model_fields.keys():
            raise RequestError(name, f"is not one of {', '.join(PoolingParams.model_fields)}")
        params = validate(PoolingParams, settings)
        return PoolingProcessor(self._processor, task, params, most_tokens=None)

    def _open_llm_engine(self) -> LLMEngine:
        self._open_engine()
        assert self._llm_engine
        return self._llm_engine

    def _open_engine(self) -> AnyEngine:
        if self._engine is None:
            raise ShoalError("this LLM is closed")
        return self._engine


def _start_engine(config: EngineConfig, progress: Progress) -> AnyEngine:
    # A process can't change its device once it has used one, so a chosen device gets an actor.
    if config.members == 1 and not config.devices:
        return Engine(EngineSpec.resolve(config), progress)
    from shoal.cluster.connect import connect_and_place

    placement = connect_and_place(config)  # first: Ray reads its environment as it is imported
    from shoal.cluster.remote_engine import RemoteEngine

    return RemoteEngine.loaded(placement, progress)


def _is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__len__"):
        return True  # if it isn't text, the processor refuses it
    # A tensor's rows have __index__ too, hence the check of their rank.
    first = prompts[0] if len(prompts) else None
    return isinstance(first, SupportsIndex) and not getattr(first, "ndim", 0)


def _as_batch(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    return cast(Sequence[Prompt], [prompts] if _is_one_prompt(prompts) else prompts)


def _one_each(
    params: SamplingParams | Sequence[SamplingParams] | None, count: int
) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        params = [params or SamplingParams()] * count
    if not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError("params", "must be a SamplingParams, or a list of them")
    if len(params) != count:
        raise RequestError("params", f"got {len(params)} for {count} prompts")
    return params


def _chat_result(reply: Reply) -> Result:
    reply.read(reply.answer.whole)
    return replace(
        _result(reply.answer),
        text=reply.joined("text"),
        reasoning=reply.joined("reasoning"),
        tool_calls=[ToolCall(call.name, call.text) for call in reply.calls],
    )


def _result(answer: OutputState) -> Result:
    whole = answer.whole
    assert whole.finish_reason
    return Result(
        text=whole.text,
        token_ids=whole.token_ids,
        finish_reason=whole.finish_reason,
        logprobs=list(whole.logprobs),
        prompt_token_ids=answer.request.prompt,
        prompt_logprobs=list(answer.prompt_logprobs),
        cached_tokens=answer.cached_tokens,
        weight_version=answer.weight_version,
    )
