"""Real gateways and replicas, over real HTTP and TCP, but in this process and without Ray.

That makes a replica cheap to start and to sabotage. tests/serving does the same to real actors.
"""

import asyncio
import threading
import time
from itertools import count
from types import SimpleNamespace

import httpx
import pytest

from shoal.actors.engine_server import EngineServer
from shoal.actors.registry import Registry
from shoal.actors.wire import Farewell
from shoal.config import ServeConfig
from shoal.engine.blueprint import Blueprint
from shoal.engine.engine import Engine
from shoal.engine.frontend import Frontend
from shoal.engine.tokenizer import Tokenizer
from shoal.host import listen_on
from shoal.router.api import Api
from shoal.router.fleet import Fleet
from shoal.router.gateway import HttpServer
from tests.serving.helpers import eventually
from tests.tiny import copy_tokenizer, write_llama


@pytest.fixture(scope="package")
def folder(tmp_path_factory, smollm_folder):
    folder = write_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    copy_tokenizer(smollm_folder, folder)
    return folder


class Replica:
    """`before_step` is given each plan, on the engine's thread."""

    def __init__(self, pond, name, config):
        self.name, self.before_step, self._pond = name, lambda plan: None, pond
        self.engine = Engine(Blueprint.draw(config))
        runner = self.engine._member.runner

        def run(plan, sampled, run=runner.run):
            self.before_step(plan)
            return run(plan, sampled)

        runner.run = run

        async def start():
            self.server = EngineServer(config, name, self.engine, store=None)
            return await self.server.start("127.0.0.1")

        self.card = pond.run(start())

    def die(self):
        """As a killed process does: with no word, and with whatever it hadn't yet sent."""

        async def cut():
            for gateway in self.server._gateways:
                gateway.writer.transport.abort()
            self.server.leave(Farewell("unheard"))

        self._pond.run(cut())

    def die_at(self, position):
        def before_step(plan):
            if any(chunk.end > position for chunk in plan):
                time.sleep(0.06)  # what it has so far is sent
                self.die()

        self.before_step = before_step

    def slow_down(self, seconds):
        self.before_step = lambda plan: time.sleep(seconds)


class Pond:
    def __init__(self, folder):
        self.folder, self.registry, self.gateways = folder, Registry("test"), []
        self.replicas, self._names = [], count()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def start(self, replicas=2, **options):
        defaults = {"model": str(self.folder), "threads": 1, "kv_cache_tokens": 4096}
        self.options = defaults | options
        self.config = ServeConfig.parse(self.options | {"replicas": replicas})
        for _ in range(replicas):
            self.add_replica()
        self.http = self.add_gateway()
        return self.replicas[:]

    def add_replica(self, before_step=None, **changes):
        config = ServeConfig.parse(self.options | changes)
        replica = Replica(self, f"r{next(self._names)}", config)
        replica.before_step = before_step or replica.before_step
        self.replicas.append(replica)
        self.registry.post(replica.card)
        return replica

    def add_gateway(self):
        async def start():
            fleet = Fleet(self.config, self.registry)
            await fleet.assemble()
            frontend = Frontend(self.folder, Tokenizer.load(self.folder, False), fleet.limits)
            api, listener = Api(self.config, frontend, fleet), listen_on("127.0.0.1", 0)
            server = HttpServer(api.asgi_app())
            serving = asyncio.create_task(server.serve([listener]))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            http = httpx.Client(base_url=url, timeout=30)
            return SimpleNamespace(api=api, server=server, serving=serving, http=http)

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
                replica.server.leave(Farewell("the test is over", is_planned=True))
            for gateway in self.gateways:
                gateway.http.close()
                await gateway.api.admission.close(0)
                gateway.server.should_exit = True
                await gateway.serving
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)


@pytest.fixture
def pond(folder, monkeypatch):
    stored = {}
    key_value_store = SimpleNamespace(
        _internal_kv_put=lambda key, value, namespace: stored.update({key: value}),
        _internal_kv_get=lambda key, namespace: stored.get(key),
        _internal_kv_del=lambda key, namespace: stored.pop(key, None),
        _internal_kv_list=lambda prefix, namespace: [
            key.encode() for key in list(stored) if key.startswith(prefix)
        ],
    )
    monkeypatch.setattr("shoal.actors.registry.internal_kv", key_value_store)
    pond = Pond(folder)
    yield pond
    pond.stop()
