"""A job's replica: rank 0 of a model, which reads and answers requests as a gateway would."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from shoal.actors.engine_actor import EngineActor
from shoal.actors.engine_thread import EngineOutputs, EngineThread
from shoal.batch.config import BatchConfig
from shoal.batch.messages import Code, FinishedRows, JobModel, Json, RowError, Task, Work
from shoal.engine.engine import Engine
from shoal.engine.messages import LoraRequest
from shoal.errors import ContextLengthError, GroupError, RequestError, ShoalError, first_line
from shoal.frontend.chat.chat import Chat
from shoal.frontend.images.media_domains import MediaDomains
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.output_state import OutputState, with_lora
from shoal.frontend.sampling_params import SamplingParams
from shoal.frontend.tokenizer import Tokenizer
from shoal.protocols import PROTOCOLS, ApiCall
from shoal.protocols.fields import read_fields

POLL_SECONDS = 0.25  # the longest that a call waits for answers
MAX_PIXEL_BYTES = 1 << 30  # of the rows in the engine, past which the next waits to be read


@dataclass(eq=False)
class _Row:
    """A row whose answers are being generated."""

    index: int
    call: ApiCall
    unfinished: int

    @property
    def pixel_bytes(self) -> int:
        return self.call.answers[0].request.pixel_bytes


class RowProcessor:
    """Answers rows on an engine. It parses them on one thread, and renders them on the caller's."""

    def __init__(self, config: BatchConfig, engine: Engine, model: JobModel) -> None:
        for lora in engine.limits.loras:
            if lora.digest != model.loras[lora.name]:
                raise ShoalError(f"the adapter in {lora.path} has changed since the job began")
        folder = engine.spec.folder
        tokenizer = Tokenizer.load(folder, config.trust_remote_code)
        frontend = InputProcessor(folder, tokenizer, engine.limits)
        frontend.grammar_of(SamplingParams(**config.sampling))  # else every row would fail
        self.max_num_seqs = engine.spec.max_sequences
        self._chat = Chat(frontend, config).fetching_from(
            MediaDomains(config.allowed_media_domains)
        )
        self._model_name, self._usual_lora, self._engine = model.name, config.lora, engine
        self._pixel_bytes, self._has_room = 0, threading.Condition()
        self._answers: dict[str, tuple[_Row, OutputState]] = {}  # by request id
        self._ended = queue.SimpleQueue[tuple[int, ApiCall | RowError]]()
        self._open, self._needs_rows = 0, threading.Event()
        self._failure: GroupError | None = None
        self._reader = ThreadPoolExecutor(1)
        self._thread = EngineThread(engine, self._advance, self._fail)
        self._stall_timeout = config.stall_timeout
        self._thread.start()

    def process(self, tasks: list[Task]) -> FinishedRows:
        """It returns early if the batch would otherwise run short."""
        self._open += len(tasks)
        for task in tasks:
            self._reader.submit(self._start, task)
        self._needs_rows.wait(POLL_SECONDS)
        self._needs_rows.clear()
        finished = FinishedRows()
        for _ in range(self._ended.qsize()):
            self._open -= 1
            _gather(finished, *self._ended.get())
        failure = self._failure or self._thread.find_hang(self._stall_timeout)
        if failure and not finished.outcomes:
            raise failure
        return finished

    def _start(self, task: Task) -> None:
        protocol, index = PROTOCOLS[task.route], task.row.index
        with self._has_room:
            self._has_room.wait_for(lambda: self._pixel_bytes < MAX_PIXEL_BYTES or self._failure)
        try:
            name = protocol.id_prefix + task.row.stamp
            lora = self._lora_of(fields := read_fields(task.body))
            call = protocol(fields, self._chat, lora.name if lora else self._model_name, name)
            with_lora(call.answers, lora)
            # One group keeps the rows in their order, which puts shared prefixes side by side.
            requests = [replace(answer.request, group="job") for answer in call.answers]
            matcher = self._chat.processor.compiler.matcher_for(requests[0])
        except Exception as error:
            return self._end(index, _row_error(error))
        row = _Row(index, call, len(requests))
        self._hold(row.pixel_bytes)
        self._answers |= {answer.request.id: (row, answer) for answer in call.answers}
        return self._thread.add(requests, matcher)

    def _lora_of(self, fields: Json) -> LoraRequest | None:
        """In a job that has no adapters, a row's `model` may be anything."""
        name = fields.get("model") or self._usual_lora
        if not self._engine.limits.loras or name in (None, self._model_name):
            return None
        return self._chat.processor.lora(name)

    def _advance(self, outputs: EngineOutputs) -> None:
        for update in outputs.updates:
            if update.request_id not in self._answers:
                continue  # its row has failed
            row, answer = self._answers[update.request_id]
            try:
                if answer.advance(update).finish_reason:
                    self._drop(answer, is_finished=True)
                    row.unfinished -= 1
                    if not row.unfinished:
                        self._hold(-row.pixel_bytes)
                        self._end(row.index, row.call)
            except ShoalError as error:
                for each in row.call.answers:
                    self._drop(each, is_finished=False)
                self._hold(-row.pixel_bytes)
                self._end(row.index, _row_error(error))

    def _hold(self, pixel_bytes: int) -> None:
        with self._has_room:
            self._pixel_bytes += pixel_bytes
            self._has_room.notify()

    def _drop(self, answer: OutputState, *, is_finished: bool) -> None:
        self._answers.pop(answer.request.id, None)
        self._engine.abort(answer.request.id, is_finished=is_finished)

    def _end(self, index: int, outcome: ApiCall | RowError) -> None:
        self._ended.put((index, outcome))
        left = self._open - self._ended.qsize()
        if not left or left <= self.max_num_seqs < self._open:
            self._needs_rows.set()

    def _fail(self, failure: GroupError) -> None:
        with self._has_room:
            self._failure = failure
            self._has_room.notify()


class BatchReplica(EngineActor):
    """The actor that runs a `RowProcessor` for the driver."""

    def open(self, config: BatchConfig, model: JobModel) -> int:
        """Load the model. Returns how many sequences it runs at once."""
        self.load(config)
        self._processor = RowProcessor(config, self._engine, model)
        return self._processor.max_num_seqs

    def process(self, tasks: list[Task]) -> FinishedRows:
        return self._processor.process(tasks)


def _gather(finished: FinishedRows, index: int, outcome: ApiCall | RowError) -> None:
    if isinstance(outcome, RowError):
        finished.outcomes[index] = outcome
        return
    finished.outcomes[index], usage = outcome.whole(), outcome.usage()
    cut_short = sum(answer.whole.finish_reason == "length" for answer in outcome.answers)
    finished.work.add(Work(**vars(usage), cut_short=cut_short))


def _row_error(error: Exception) -> RowError:
    code: Code = "server_error"
    if isinstance(error, RequestError):
        is_too_long = isinstance(error, ContextLengthError)
        code = "context_length_exceeded" if is_too_long else "invalid_request"
    return RowError(code, str(error) if isinstance(error, ShoalError) else first_line(error))
