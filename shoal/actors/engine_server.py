"""The replica's end of the wire: takes gateways' requests, and sends each its own updates."""

import asyncio
import hmac
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass, field
from functools import partial

from shoal.actors import wire
from shoal.actors.answer_cache import AnswerCache
from shoal.actors.autoscaling_policy import demand, prefill_demand
from shoal.actors.engine_thread import EngineOutputs, EngineThread
from shoal.actors.kv_loader import KVLoader, Loading
from shoal.actors.kv_store_client import KVStoreClient, KVStoreConfig
from shoal.actors.registry import Registry
from shoal.actors.remote_prefill import PrefillContext, export_pages
from shoal.actors.weight_sync import WeightSync
from shoal.actors.wire import (
    OpenRequests,
    PagesSent,
    ReplicaInfo,
    ReplicaInput,
    ReplicaOutput,
    Role,
    Shutdown,
    WeightCommand,
    WeightReply,
)
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.messages import Request, Update
from shoal.errors import GroupError, ShoalError, first_line
from shoal.frontend.grammar.compiler import GrammarCompiler
from shoal.frontend.input_processor import read_eos_ids

logger = logging.getLogger(__name__)

# A chunk over HTTP costs CPU that the kernels could use. So a request's first and last updates
# go at once, and those between are merged: for so long for each open request, within limits.
_MERGE_SECONDS_EACH, _LEAST_MERGE_SECONDS, _MOST_MERGE_SECONDS = 0.006, 0.04, 0.1
_HANDSHAKE_SECONDS = 10


@dataclass(frozen=True)
class ReplicaConfig:
    """What a replica needs to load a model and serve it."""

    pool: str  # under which it registers
    engine: EngineConfig
    kv_store: KVStoreConfig
    stall_timeout: float
    heartbeat_timeout: float
    follows_weights: bool = False  # whether it loads the updates that the registry records
    role: Role = "decode"
    splits_prefill: bool = False  # whether its model has replicas of both roles


@dataclass(eq=False)
class _Connection:
    """A gateway's connection or a decoding replica's, with its requests and what is yet to send."""

    writer: asyncio.StreamWriter
    requests: OpenRequests = field(default_factory=OpenRequests)
    outbox: list[Update] = field(default_factory=list)
    weight_replies: list[WeightReply] = field(default_factory=list)
    pages_sent: PagesSent | None = None
    # The work on each prompt outside the engine, with the ids of the requests that still want it.
    starting: dict[asyncio.Task[None], set[str]] = field(default_factory=dict)


class EngineServer:
    """Serves an engine to gateways over TCP, and tells them when it shuts down."""

    def __init__(
        self,
        config: ReplicaConfig,
        name: str,
        engine: Engine,
        store: str | None,
        find_host: Callable[[], str],
    ) -> None:
        """`store` names the KV block store. `find_host` gives the address of whoever calls it."""
        self._host = find_host()
        self._config, self._name, self._engine, self._store = config, name, engine, store
        self._compiler = GrammarCompiler.of(engine.spec)
        self._secret = secrets.token_bytes(32)
        self._loop = loop = asyncio.get_running_loop()
        self.shutdown: asyncio.Future[Shutdown] = loop.create_future()
        self._thread = EngineThread(engine, self._post_outputs, self.post_failure)
        self._kv_client: KVStoreClient | None = None
        self._loader: KVLoader | None = None
        if engine.spec.shares_pages and (store or config.splits_prefill):
            self._kv_client = KVStoreClient(config.kv_store, name, store, engine, self._thread)
            timeouts = (config.heartbeat_timeout, config.stall_timeout)
            self._prefill = PrefillContext(
                engine, self._thread, self._kv_client, find_host, *timeouts
            )
            self._loader = KVLoader(self._prefill)
        self.stats, self._expert_load = engine.stats(), engine.expert_load()
        self._is_load_new = False
        self._token_ids = list(range(engine.limits.vocab_size))
        self._gateways: set[_Connection] = set()
        self._owners: dict[str, _Connection] = {}  # by request id
        self._loadings: dict[str, Loading] = {}  # likewise, until a request's first token
        self._answers = AnswerCache()
        self._spawned: set[asyncio.Task[None]] = set()
        self._outputs = deque[EngineOutputs]()  # from the engine's thread, until the next flush
        self._flush_timer: asyncio.TimerHandle | None = None
        self._last_flush = 0.0
        self._weights = WeightSync(
            engine.updater, self._thread, lambda: bool(self._owners), self._after_swap
        )

    @property
    def demand(self) -> float:
        """Its work, in replicas."""
        if self._config.role == "prefill":
            return prefill_demand(self.stats, self._backlog(), self._engine.spec.step_tokens)
        return demand(self.stats, self._engine.spec.max_sequences)

    async def start(self, registry: Registry) -> ReplicaInfo:
        """Listen on a free port. Returns once it has tried to load the newest weights."""
        end_ids = tuple(sorted(read_eos_ids(self._engine.spec.folder)))
        await asyncio.to_thread(self._compiler.prepare, end_ids)
        self._server = await asyncio.start_server(self._serve, self._host, 0)
        self._thread.start()
        tasks = [self._heartbeat(), *([self._kv_client.run()] if self._kv_client else [])]
        self._tasks: list[asyncio.Task[object]] = list(map(asyncio.create_task, tasks))
        config, engine = self._config.engine, self._engine
        if self._config.follows_weights:
            following = self._weights.follow(partial(registry.newest_weights, config.revision))
            looked = asyncio.create_task(self._weights.has_looked.wait())
            self._tasks += [asyncio.create_task(following), looked]
            await asyncio.wait([looked])  # a shutdown cancels it
        return ReplicaInfo(
            id=self._name,
            host=self._host,
            port=self._server.sockets[0].getsockname()[1],
            secret=self._secret,
            started=time.time(),
            limits=engine.limits,
            max_num_seqs=engine.spec.max_sequences,
            fingerprint=engine.fingerprint,
            page_size=config.page_size,
            store=self._store,
            shares_pages=engine.spec.shares_pages,
            device=engine.spec.platform.name,
            ranks=engine.workers[: engine.spec.page_holders],
            experts=engine.workers[engine.spec.page_holders :],
            revision=config.revision,
            role=self._config.role,
        )

    def post_failure(self, failure: GroupError) -> None:
        """From any thread."""
        shutdown = Shutdown(str(failure), worker=failure.worker)
        self._loop.call_soon_threadsafe(self.shut_down, shutdown)

    def shut_down(self, shutdown: Shutdown) -> None:
        """Tell the gateways why, and hang up. They continue the requests elsewhere."""
        if self.shutdown.done():
            return
        logger.warning("Replica %s is shutting down: %s", self._name, shutdown.cause)
        self.shutdown.set_result(shutdown)
        self._flush()
        self._server.close()
        for gateway in self._gateways:
            gateway.writer.close()
        for task in self._tasks:
            task.cancel()

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            if self._loop.time() - self._last_flush > wire.HEARTBEAT_SECONDS / 2:
                self._flush()
            frozen = self._engine.executor.find_frozen(self._config.heartbeat_timeout)
            if hang := frozen or self._thread.find_hang(self._config.stall_timeout):
                self.post_failure(hang)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gateway = _Connection(writer)
        try:
            if await self._authenticate(reader) and not self.shutdown.done():
                self._gateways.add(gateway)
                self._is_load_new = True
                self._flush()
                while message := await wire.receive(reader, ReplicaInput):
                    self._handle(gateway, message)
        finally:
            self._gateways.discard(gateway)
            self._weights.release_all(gateway)
            self._handle(gateway, ReplicaInput(abort=tuple(gateway.requests.ids)))
            for task in gateway.starting:
                task.cancel()
            writer.close()

    async def _authenticate(self, reader: asyncio.StreamReader) -> bool:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                offered = await reader.readexactly(len(self._secret))
            return hmac.compare_digest(offered, self._secret)
        except (asyncio.IncompleteReadError, OSError):
            return False

    def _handle(self, gateway: _Connection, message: ReplicaInput) -> None:
        if message.drain:
            return self.shut_down(Shutdown("an operator drained it", is_planned=True))
        if message.weights and message.weights.action == "load_lora":
            return self._spawn(self._load_lora(gateway, message.weights))
        if message.weights:
            return self._weights.handle(message.weights, gateway, partial(self._reply, gateway))
        for request in message.start:  # sharing the int objects cuts a queue's memory to a fifth
            request.prompt[:] = map(self._token_ids.__getitem__, request.prompt)
        gateway.requests.apply_message(message)
        self._owners |= {request.id: gateway for request in message.start}
        if message.abort:
            self._abort(gateway, message.abort)
            self._thread.abort(message.abort, message.are_finished)
        if message.start:
            task = asyncio.create_task(self._add_requests(gateway, message))
            gateway.starting[task] = {request.id for request in message.start}
            task.add_done_callback(gateway.starting.pop)
        if message.export:
            self._flush()  # gateways learn of its backlog only from here
        return None

    def _abort(self, gateway: _Connection, request_ids: Collection[str]) -> None:
        for request_id in request_ids:
            self._owners.pop(request_id, None)
            self._loadings.pop(request_id, None)
        for task, waiting in gateway.starting.items():
            waiting.difference_update(request_ids)
            if not waiting:
                task.cancel()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._spawned.add(task := asyncio.create_task(work))
        task.add_done_callback(self._spawned.discard)

    async def _load_lora(self, gateway: _Connection, command: WeightCommand) -> None:
        load = partial(self._engine.loras.load, command.lora_name, command.path)
        try:
            reply = WeightReply(command.update, (await self._thread.attempt(load)).digest)
        except ShoalError as error:
            reply = WeightReply(command.update, error=str(error))
        self._reply(gateway, reply)

    def _reply(self, gateway: _Connection, reply: WeightReply) -> None:
        gateway.weight_replies.append(reply)
        self._flush()

    def _after_swap(self) -> None:
        self._flush()
        if self._kv_client:
            self._spawn(self._kv_client.drop_cold(self._engine.updater.version))

    async def _add_requests(self, gateway: _Connection, message: ReplicaInput) -> None:
        """Pages are loaded, and a grammar compiled, while the engine gets on with others."""
        requests = wire.with_images(message.start, message.start[0].images)
        compiling = None
        if grammar := requests[0].grammar:
            compiling = self._loop.run_in_executor(None, self._compiler.compile, grammar)
        if message.export and message.export.store and self._kv_client:
            self._kv_client.use_store(message.export.store)
        if self._loader:
            loading = await self._loader.load(requests, message.fetch, message.prefill)
            self._loadings |= {each.id: loading for each in requests if each.id in self._owners}
        try:
            compiled = await compiling if compiling else None
        except Exception as error:  # the gateway could, so this node's files are at fault
            cause = f"a replica can't compile grammars: {first_line(error)}"
            failed = [Update(request.id, error=cause) for request in requests]
            return self._post_outputs(EngineOutputs(failed, self.stats, None))
        wanted = [self._resumed(each) for each in requests if each.id in self._owners]
        self._thread.add(wanted, compiled)
        if message.export:
            tell = partial(self._tell_of_pages, gateway)
            await export_pages(self._prefill, requests[0], message.export, tell)
        return None

    def _tell_of_pages(self, gateway: _Connection, sent: PagesSent) -> None:
        gateway.pages_sent = sent
        self._flush()

    def _resumed(self, request: Request) -> Request:
        request, kept = self._answers.resume(request)
        if kept:
            self._owners[request.id].outbox.append(kept)
        return request

    def _post_outputs(self, outputs: EngineOutputs) -> None:
        """From any thread. Waking the event loop takes a core from the kernels, so most wait."""
        self._outputs.append(outputs)
        if self._is_urgent(outputs):
            self._loop.call_soon_threadsafe(self._flush)
        elif not self._flush_timer:
            self._loop.call_soon_threadsafe(self._start_flush_timer)

    def _start_flush_timer(self) -> None:
        if not self._flush_timer:
            merged = max(_MERGE_SECONDS_EACH * len(self._owners), _LEAST_MERGE_SECONDS)
            due = self._last_flush + min(merged, _MOST_MERGE_SECONDS)
            self._flush_timer = self._loop.call_at(due, self._on_flush_timer)

    def _on_flush_timer(self) -> None:
        self._flush_timer = None  # first, so that no output is posted to a timer that has looked
        if self._outputs:
            self._flush()
            self._start_flush_timer()

    def _is_urgent(self, outputs: EngineOutputs) -> bool:
        """Whether an answer begins or ends."""
        for update in outputs.updates:
            gateway = self._owners.get(update.request_id)
            if not gateway or update.is_last or update.request_id in gateway.requests.prefilling:
                return True
        return False

    def _distribute(self, outputs: EngineOutputs) -> None:
        self.stats = outputs.stats
        if outputs.expert_load:
            self._expert_load, self._is_load_new = outputs.expert_load, True
        if self._kv_client:
            has_prompts = any(gateway.requests.prefilling for gateway in self._gateways)
            self._kv_client.notify(has_prompts or not outputs.updates or self._is_urgent(outputs))
        for update in outputs.updates:
            if not (gateway := self._owners.get(update.request_id)):
                continue  # aborted while its step ran
            if loading := self._loadings.get(update.request_id):
                loading.apply(update)
                if update.token_ids or update.is_last:
                    del self._loadings[update.request_id]
            self._answers.record(update)
            gateway.outbox.append(update)
            gateway.requests.apply_update(update)
            if update.is_last:
                del self._owners[update.request_id]

    def _backlog(self) -> int:
        return sum(gateway.requests.backlog for gateway in self._gateways)

    def _flush(self) -> None:
        while self._outputs:
            self._distribute(self._outputs.popleft())
        self._last_flush = self._loop.time()
        load, self._is_load_new = self._expert_load if self._is_load_new else None, False
        backlog, by_priority = self._backlog(), Counter[int]()
        for gateway in self._gateways if self._config.role == "prefill" else ():
            by_priority += gateway.requests.backlog_by_priority
        for gateway in self._gateways:
            message = ReplicaOutput(
                updates=gateway.outbox,
                stats=self.stats,
                others_open=len(self._owners) - len(gateway.requests.ids),
                others_backlog=backlog - gateway.requests.backlog,
                fetch_share=self._kv_client.fetch_share if self._kv_client else 1,
                expert_load=load,
                shutdown=self.shutdown.result() if self.shutdown.done() else None,
                weight_replies=tuple(gateway.weight_replies),
                weights_error=self._weights.error,
                remote_prefills=self._loader.remote_prefills if self._loader else 0,
                prefill_fallbacks=self._loader.fallbacks if self._loader else 0,
                pages_sent=gateway.pages_sent,
                backlog_by_priority=dict(by_priority),
            )
            wire.send(gateway.writer, message)
            gateway.outbox, gateway.weight_replies, gateway.pages_sent = [], [], None
