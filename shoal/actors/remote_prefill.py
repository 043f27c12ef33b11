"""Both ends of a prompt that is prefilled on one replica and decoded on another.

The decoding replica connects to the prefill replica as a gateway would, once for each prompt, and
hangs up to abort it. That connection says which pages are on their way. Their bytes go from each
rank to the same rank, and land in the prefix cache, where the request finds them as it would any.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shoal.actors import wire
from shoal.actors.engine_thread import EngineThread
from shoal.actors.kv_store_client import POLL_SECONDS, KVStoreClient
from shoal.actors.wire import Export, PagesSent, PrefillOffer, ReplicaInput, ReplicaOutput
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_transfer.connector import PageFetch, Prefix
from shoal.engine.kv_transfer.prefill_export import PrefillExport
from shoal.engine.messages import Request
from shoal.engine.worker.page_transfer import PageTransfer
from shoal.errors import ShoalError, first_line
from shoal.stall_detector import StallDetector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrefillContext:
    """What either end uses of its replica."""

    engine: Engine
    thread: EngineThread
    pages: KVStoreClient
    find_host: Callable[[], str]  # is called by each rank
    heartbeat_timeout: float
    stall_timeout: float


def check_can_split(spec: EngineSpec) -> None:
    """A prefill replica's pages land in the prefix cache, so they must be able to travel."""
    if spec.model.encoder:
        raise ShoalError("prefill_replicas is for models that generate, and this is an encoder")
    if spec.parallel.dp_attention:
        cause = "with dp_attention, a request's pages are on one rank, and stay there"
    elif not spec.shares_pages:
        cause = "that takes enable_prefix_caching, and kv_cache=paged"
    else:
        return
    raise ShoalError(f"prefill_replicas needs pages that can go to another replica; {cause}")


class RemotePrefill:
    """The decoding replica's end, for one prompt."""

    def __init__(
        self, context: PrefillContext, offer: PrefillOffer, request: Request, prefix: Prefix
    ) -> None:
        self._context, self._offer, self._prefix = context, offer, prefix
        self._connector, self._thread = context.pages.connector, context.thread
        self._request = Request(
            id=request.id,
            prompt=request.prompt + request.answered,
            max_tokens=0,
            salt=request.salt,
            group=request.group,
            weight_version=request.weight_version,
            images=request.images,
            lora=request.lora,
            priority=request.priority,
        )
        self._ticket, self._messages = next(self._connector.tickets), 0
        self._pieces = asyncio.Queue[list[bytes] | None]()  # that are on their way, and then None
        self._fault = "its pages were evicted, or couldn't be sent"
        self.computed_at: float | None = None  # when the prefill ended, by time.monotonic()
        self.cached_tokens = 0  # that the prefill replica's own cache had

    async def run(self) -> bool:
        """Returns whether all the pages came. If not, any that did are cached all the same."""
        cache, hashes = self._connector.cache, self._prefix.hashes
        if len(cache.keys_to_reuse(hashes)) > cache.pool.size - cache.pool.held:
            self._fault = "this replica has no room for its pages"
        else:
            await self._transfer()
        prompt = self._request.prompt
        cached = cache.longest_prefix(self._prefix.table, prompt, len(prompt) - 1)
        # The last snapshot of a recurrent state may be a page short.
        if self.computed_at and cached // cache.page_size >= len(hashes) - 1:
            return True
        logger.info("Not leaving a prompt to replica %s: %s", self._offer.replica, self._fault)
        return False

    async def _transfer(self) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            listen = partial(self._connector.listen, self._ticket, self._context.find_host)
            addresses, store = await self._thread.do(listen), self._context.pages.store
            export = Export(self._prefix.cached, addresses, store)
            tasks += map(asyncio.create_task, (self._land(), self._listen(export)))
            silence = StallDetector(wire.LOOK_SECONDS)
            while not (await asyncio.wait(tasks[:1], timeout=wire.LOOK_SECONDS))[0]:
                if silence.is_stalled(self._messages, self._context.heartbeat_timeout):
                    self._fault = f"it has been silent for {silence.seconds:.0f} s"
                    return
        finally:
            for task in tasks:
                task.cancel()
            self._thread.post(partial(self._connector.discard, self._ticket))

    async def _listen(self, export: Export) -> None:
        offer, writer = self._offer, None
        try:
            reader, writer = await asyncio.open_connection(offer.host, offer.port)
            writer.write(offer.secret)
            message = ReplicaInput((self._request,), (offer.work,), offer.fetch, export=export)
            wire.send(writer, message)
            while output := await wire.receive(reader, ReplicaOutput):
                self._read(output)
            self._fault = "it died, or its connection broke"
        except OSError as error:
            self._fault = first_line(error)
        finally:
            self._pieces.put_nowait(None)
            if writer:
                writer.transport.abort()

    def _read(self, output: ReplicaOutput) -> None:
        self._messages += 1
        for update in output.updates:
            if update.error:
                raise ConnectionError(update.error)
            if update.is_last:
                self.computed_at, self.cached_tokens = time.monotonic(), update.cached_tokens
        if sent := output.pages_sent:
            for piece in (*sent.pieces, *[None] * sent.is_last):
                self._pieces.put_nowait(piece)

    async def _land(self) -> None:
        connector, cached = self._connector, self._prefix.hashes[: self._prefix.cached]
        known = connector.cache.keys_to_reuse(cached) if cached else []
        with suppress(TimeoutError):
            while keys := await self._pieces.get():
                fetch = PageFetch(self._ticket, known + keys, len(known))
                async with asyncio.timeout(self._context.stall_timeout):
                    await self._context.pages.land(fetch)
                if not connector.holds(known := fetch.keys):
                    return
                self._thread.post(partial(connector.tell, PageTransfer.drop_piece, self._ticket))


async def export_pages(
    context: PrefillContext, request: Request, order: Export, tell: Callable[[PagesSent], None]
) -> None:
    """The prefill replica's end, for a request that has been added to its engine."""
    connector, thread = context.pages.connector, context.thread
    prefix = await asyncio.to_thread(connector.prefix, request)
    export = PrefillExport(connector, request, prefix, order.first)
    thread.post(partial(export.connect, order.addresses, context.heartbeat_timeout))
    try:
        while not export.is_over:  # a busy engine runs one of these after each step
            pieces = await thread.do(partial(export.send, context.engine.sequences))
            if pieces or export.is_over:
                tell(PagesSent(pieces, export.is_over))
            await asyncio.sleep(POLL_SECONDS)
    finally:
        thread.post(export.close)
