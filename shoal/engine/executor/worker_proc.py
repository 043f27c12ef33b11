"""The main loop of a worker's process, which runs the calls that rank 0 sends."""

import gc
import logging
import math
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from shoal.config import EngineConfig
from shoal.distributed.process_group import RendezvousInfo, connect, disconnect
from shoal.distributed.shm_segment import Segment
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.affinity import CorePinning
from shoal.engine.executor.heartbeats import HEARTBEAT_SECONDS, Heartbeat
from shoal.engine.executor.peer_devices import own_device, show_peers
from shoal.engine.kv_cache_size import out_of_memory
from shoal.engine.step_plan import StepPlan
from shoal.engine.tcp_connections import Address
from shoal.engine.worker.worker import Worker
from shoal.errors import first_line
from shoal.host import usable_cores
from shoal.kernels.platforms import choose_platform
from shoal.models.hub import model_folder
from shoal.models.layers.stage_boundary import HandOver

if TYPE_CHECKING:
    from shoal.kernels.cpu._native import Channel

logger = logging.getLogger(__name__)

T = TypeVar("T")

START_SECONDS = 1800  # for a part of start-up that may compile kernels, or connect many hosts
_CALL_PIECE_BYTES = 1 << 20
_GRACE_SECONDS = 2  # for whoever started the process to end it, which makes less noise


class Call(NamedTuple):
    """What the executor sends to every worker."""

    function: Callable[..., Any]  # of a `WorkerProc`
    arguments: tuple[object, ...]
    wants_reply: bool


class WorkerFailure(NamedTuple):
    """A worker's last message, if a call raises."""

    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "WorkerFailure":
        is_memory = isinstance(error, torch.OutOfMemoryError)
        return cls(out_of_memory(error) if is_memory else first_line(error))


class WorkerProc:
    """The steps from a bare process to a `Worker`. Rank 0 takes them too."""

    spec: EngineSpec

    def __init__(self, index: int, host: str, nodes: Sequence[str]) -> None:
        self.index, self.host, self._nodes = index, host, nodes
        self.worker: Worker | None = None
        # If so, calls come by its connection, where they queue while its stage is behind.
        self.is_pipelined = False
        self._cores, self._pinning = usable_cores(), CorePinning()  # counted before it is pinned

    def download(self, config: EngineConfig) -> None:
        model_folder(config)

    def resolve(self, config: EngineConfig, is_tied: bool | None) -> EngineSpec:
        # Ranks and expert actors take turns, so each kind shares all of the host's cores.
        ranks = config.tp * config.pp
        kind = self._nodes[:ranks] if self.index < ranks else self._nodes[ranks:]
        node = self._nodes[self.index]
        is_on_cpu = not choose_platform(config.device, config.kernels).is_accelerator
        if is_on_cpu and self.index < ranks:  # before the kernels' threads and the weights
            threads = self._pinning.pin(
                kind[: self.index].count(node), kind.count(node), config.threads
            )
        else:
            threads = config.threads or max(1, self._cores // kind.count(node))
        return EngineSpec.resolve(
            config.model_copy(update={"threads": threads}), self.index, is_tied
        )

    def prepare(self, config: EngineConfig, is_tied: bool) -> str:
        self.is_pipelined = config.pp > 1
        self.spec = self.resolve(config, is_tied)
        return self.spec.arithmetic

    def join(self, rendezvous: RendezvousInfo) -> None:
        spec, model = self.spec, self.spec.model
        copies = model.experts.routing.chosen if model.experts else 1
        widths = (
            model.vocab_size,
            model.intermediate_size,
            model.num_attention_heads * model.head_dim,
        )
        most_values = spec.step_tokens * max(*widths, copies * model.hidden_size)
        if spec.config.pp > 1:  # an encoder's last prompt may overrun a step
            tokens = spec.step_tokens + (model.max_positions if model.encoder else 0)
            most_values = max(most_values, tokens * HandOver(model, spec.kernels).width)
        timeout_seconds = spec.config.collective_timeout
        if spec.platform.is_accelerator:  # its steps have their own deadline
            timeout_seconds = max(timeout_seconds, START_SECONDS)
        collectives = connect(
            rendezvous,
            spec.parallel,
            spec.kernels,
            self.host,
            most_values,
            timeout_seconds,
            self._cores,
        )
        self.worker = Worker(spec, collectives, self._nodes[self.index])

    def unload(self) -> None:
        """Give up the last model, if there was one, and its connections."""
        self.worker = None
        disconnect()
        self._pinning.release()

    def execute(self, plan: StepPlan) -> None:
        assert self.worker
        for _ in self.worker.execute(plan):
            pass  # rank 0 needs every rank's shard of the logits

    def finish_step(self) -> None:
        assert self.worker
        for _ in self.worker.finish_step():
            pass

    def call(self, method: Callable[..., T], args: Sequence[object], named: dict[str, Any]) -> T:
        return method(self.worker, *args, **named)

    def answer(self, method: Callable[..., T], args: Sequence[object], named: dict[str, Any]) -> T:
        """A call that rank 0 waits for. The last stage's device mustn't wait for it meanwhile."""
        if self.worker:
            self.worker.drain_pipeline()
        return self.call(method, args, named)


def open_calls(segment: Segment, workers: int) -> "Channel":
    return segment.open([0], range(1, workers), _CALL_PIECE_BYTES, timeout_seconds=math.inf)


def run_worker(address: Address, index: int, host: str) -> None:
    """Be worker `index`, on `host`. The process ends when rank 0 hangs up."""
    connection, sending = address.connect(), threading.Lock()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    send((index, own_device()))
    nodes, devices, segment_path = connection.recv()
    show_peers(index, nodes, devices)
    inbox = queue.SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    threading.Thread(target=_beat, args=(send,), daemon=True).start()
    try:
        process = WorkerProc(index, host, nodes)
        next_call: Callable[[], bytes] = inbox.get
        if segment_path:
            segment = Segment(index, len(nodes), segment_path)  # must outlive the channel
            next_call = open_calls(segment, len(nodes)).receive
        gc.freeze()  # a full collection of the libraries' objects would stall every worker
        while True:
            call: Call = pickle.loads(inbox.get() if process.is_pipelined else next_call())
            if call.wants_reply:
                send(Heartbeat(begins_call=True))
            result = call.function(process, *call.arguments)
            if call.wants_reply:
                send(result)
    except Exception as error:
        logger.exception("Worker %d failed", index)
        with suppress(OSError):
            send(WorkerFailure.of(error))
        threading.Event().wait()  # rank 0 will hang up


def _beat(send: Callable[[object], None]) -> None:
    with suppress(OSError):
        while True:
            send(Heartbeat())
            time.sleep(HEARTBEAT_SECONDS)


def _listen(connection: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    with suppress(OSError, EOFError):
        while True:
            inbox.put(connection.recv_bytes())
    time.sleep(_GRACE_SECONDS)
    os._exit(1)  # the other thread may be deep in a collective
