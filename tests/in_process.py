"""Real gateways and replicas, over real HTTP and TCP, but in this process and without Ray.

That makes a replica cheap to start and to sabotage. tests/cluster does the same to real actors.
"""

import asyncio
import os
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from unittest import mock

import httpx

from shoal.actors.engine_server import EngineServer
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

        async def start():
            self.server = EngineServer(config, name, self.engine, store=None)
            return await self.server.start("127.0.0.1", Registry("test", config.pool))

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

    def slow_down(self, seconds):
        self.before_step = lambda plan: time.sleep(seconds)


class InProcessCluster:
    def __init__(self, folder):
        self.folder, self.gateways = folder, []
        self.replicas, self._names = [], count()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, work):
        return self.spawn(work).result()

    def spawn(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def start(self, replicas=2, **options):
        """With `models`, each has that many replicas."""
        named = {} if "models" in options else {"model": str(self.folder)}
        defaults = {"threads": 1, "kv_cache_tokens": 4096, "request_log": os.devnull}
        self.configs = ServeConfig.parse_all(named | defaults | options | {"replicas": replicas})
        self.registries = [Registry("test", name) for name in pool_names(self.configs)]
        for index in list(range(len(self.configs))) * replicas:
            self.add_replica(index=index)
        self.http = self.add_gateway()
        return self.replicas[:]

    def add_replica(self, before_step=None, index=0, **changes):
        config = ServeConfig.parse(self.configs[index].model_dump() | changes)
        pool = pool_names([*self.configs[:index], config])[-1]
        replica = Replica(self, f"r{next(self._names)}", replica_config(config, pool), index)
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
    with mock.patch("shoal.ray_compat.internal_kv", key_value_store):
        cluster = InProcessCluster(folder)
        try:
            yield cluster
        finally:
            cluster.stop()
