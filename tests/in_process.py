"""Real gateways and replicas, over real HTTP and TCP, but in this process and without Ray.

That makes a replica cheap to start and to sabotage. tests/cluster does the same to real actors.
"""

import asyncio
import os
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from unittest import mock

import httpx
from ray.exceptions import RayActorError, RayError

from shoal.actors.engine_server import EngineServer
from shoal.actors.kv_store import KVStore
from shoal.actors.registry import Registry
from shoal.actors.wire import Shutdown
from shoal.cluster.app import http_config, pool_names, replica_config, served_model_config
from shoal.config import ServeConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.frontend.tokenizer import Tokenizer
from shoal.host import listen_on
from shoal.router.gateway import HttpServer
from shoal.router.http.routes import Api
from shoal.router.served_model import ServedModel
from tests.cluster.helpers import eventually


def furthest(plan):
    return max(start + count for start, count in zip(plan.starts, plan.counts, strict=True))


class Replica:
    """`before_step` is given each plan, on the engine's thread."""

    def __init__(self, cluster, name, config, index):
        self.index, self._script, self._last_request = index, None, None
        self.name, self.before_step, self._cluster = name, lambda plan: None, cluster
        self.engine = Engine(EngineSpec.resolve(config.engine))
        runner = self.engine._worker.runner

        def run(plan, sampled, run=runner.run):
            self.before_step(plan)
            return run(plan, sampled)

        runner.run = run

        def apply(logits, sequences, apply=self.engine._sampler.grammar_masks.apply):
            for row, sequence in enumerate(sequences):
                self._last_request = sequence.request
                said = len(sequence.tokens) - len(sequence.request.prompt)
                for token in (self._script or [])[said : said + 1]:
                    logits[row, token] += 1000
            return apply(logits, sequences)

        self.engine._sampler.grammar_masks.apply = apply

        store = "store" if cluster.store and config.role == "decode" else None

        async def start():
            self.server = EngineServer(config, name, self.engine, store, lambda: "127.0.0.1")
            return await self.server.start(Registry("test", config.pool))

        self.info = cluster.run(start())

    @cached_property
    def tokenizer(self):
        return Tokenizer.load(self.engine.spec.folder)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self._last_request.prompt)

    def recite(self, text):
        """Have the model favour this answer over all that a grammar allows. None undoes it."""
        self._script = text and [*self.tokenizer.encode(text), self.tokenizer.eos_id]

    def die(self):
        """As a killed process does: with no word, and with whatever it hadn't yet sent."""

        async def cut():
            for gateway in self.server._gateways:
                gateway.writer.transport.abort()
            self.server.shut_down(Shutdown("unheard"))

        self._cluster.run(cut())

    def die_at(self, position):
        def before_step(plan):
            if furthest(plan) > position:
                time.sleep(0.06)  # what it has so far is sent
                self.die()

        self.before_step = before_step

    def hold_at(self, position):
        """Past the step that gets there, its engine only runs commands.

        Returns an event that says so, and one that lets it go on.
        """
        is_held, release, engine = threading.Event(), threading.Event(), self.engine

        def step():
            if any(each.computed >= position for each in engine.sequences.values()):
                is_held.set()
            return Engine.step(engine) if not is_held.is_set() or release.wait(0.005) else []

        engine.step = step
        return is_held, release

    def slow_down(self, seconds):
        self.before_step = lambda plan: time.sleep(seconds)


class StoreActor:
    """A real `KVStore`, behind as much of an actor's handle as Shoal uses."""

    def __init__(self, cluster, state):
        self._cluster, self.state, self.is_dead = cluster, state, False

    def __getattr__(self, name):
        async def call(*arguments):
            if self.is_dead:
                raise RayActorError
            try:
                return await getattr(self.state, name)(*arguments)
            except LookupError as error:
                raise RayError(error) from error

        return SimpleNamespace(remote=lambda *given: Reference(self._cluster.spawn(call(*given))))


class Reference:
    """Stands in for Ray's reference to an object, or to a call's result."""

    def __init__(self, future):
        self._future = future

    def __await__(self):
        return asyncio.wrap_future(self._future).__await__()

    @classmethod
    def put(cls, value):
        (future := Future()).set_result(value)
        return cls(future)

    @classmethod
    def get(cls, given, timeout):
        if isinstance(given, list):
            return [cls.get(each, timeout) for each in given]
        return given._future.result(timeout)


class InProcessCluster:
    def __init__(self, folder):
        self.folder, self.gateways = folder, []
        self.replicas, self._names, self.store = [], count(), None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, work):
        return self.spawn(work).result()

    def spawn(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def start(self, replicas=2, store=False, **options):
        """With `models`, each has that many replicas. Any prefill replicas come after the others.

        Only with `store` is there a KV store, which all share.
        """
        named = {} if "models" in options else {"model": str(self.folder)}
        defaults = {"threads": 1, "kv_cache_tokens": 4096, "request_log": os.devnull}
        self.configs = ServeConfig.parse_all(named | defaults | options | {"replicas": replicas})
        self.registries = [Registry("test", name) for name in pool_names(self.configs)]
        if store:
            self.replace_store()
        for index in list(range(len(self.configs))) * replicas:
            self.add_replica(index=index)
        for index, config in enumerate(self.configs):
            for _ in range(config.prefill_replicas.least if config.prefill_replicas else 0):
                self.add_replica(index=index, role="prefill")
        self.http = self.add_gateway()
        return self.replicas[:]

    def replace_store(self):
        if self.store:
            self.store.is_dead = True
        self.store = StoreActor(self, KVStore(int(self.configs[0].kv_store_memory)))

    def add_replica(self, before_step=None, index=0, role="decode", **changes):
        config = ServeConfig.parse(self.configs[index].model_dump() | changes)
        pool = pool_names([*self.configs[:index], config])[-1]
        replica = Replica(self, f"r{next(self._names)}", replica_config(config, pool, role), index)
        replica.before_step = before_step or replica.before_step
        self.replicas.append(replica)
        Registry("test", pool).register(replica.info)
        return replica

    def add_gateway(self, **changes):
        async def start():
            configs = [ServeConfig.parse(each.model_dump() | changes) for each in self.configs]
            models = map(served_model_config, configs, pool_names(self.configs))
            loading = [ServedModel.load(model, "test") for model in models]
            api = Api(http_config(configs[0]), await asyncio.gather(*loading), "test")
            server, listener = HttpServer(api.asgi_app()), listen_on("127.0.0.1", 0)
            serving = asyncio.create_task(server.serve([listener]))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            http = httpx.Client(base_url=url, timeout=60)
            ready = next(iter(api.models.values())).replicas.ready
            return SimpleNamespace(api=api, server=server, serving=serving, http=http, ready=ready)

        self.gateways.append(self.run(start()))
        return self.gateways[-1].http

    def status(self):
        return self.http.get("/status").json()

    def states(self, key):
        return {replica["id"]: replica[key] for replica in self.status()["replicas"]}

    def failures(self, count):
        return eventually(lambda: len(found := self.status()["failures"]) >= count and found, 20)

    def stop(self):
        async def stop():
            for replica in self.replicas:
                replica.server.shut_down(Shutdown("the test is over", is_planned=True))
            for gateway in self.gateways:
                gateway.http.close()
                await gateway.api.close(0)
                gateway.server.should_exit = True
                await gateway.serving
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)


@contextmanager
def in_process_cluster(folder=None):
    stored = {}

    def put(key, value, namespace, overwrite=True):
        """Returns whether the key was there."""
        if overwrite:
            return stored.update({key: value})
        return stored.setdefault(key, value) is not value

    key_value_store = SimpleNamespace(
        _internal_kv_put=put,
        _internal_kv_get=lambda key, namespace: stored.get(key),
        _internal_kv_del=lambda key, **_: stored.pop(key, None),
        _internal_kv_list=lambda prefix, namespace: [
            key.encode() for key in list(stored) if key.startswith(prefix)
        ],
    )
    ray = SimpleNamespace(put=Reference.put, get=Reference.get, get_actor=lambda *_: cluster.store)
    ray.is_initialized = lambda: False
    with (
        mock.patch("shoal.ray_compat.internal_kv", key_value_store),
        mock.patch("shoal.actors.store_handle.ray", ray),
        mock.patch("shoal.actors.kv_store.ray", ray),
    ):
        cluster = InProcessCluster(folder)
        try:
            yield cluster
        finally:
            cluster.stop()
