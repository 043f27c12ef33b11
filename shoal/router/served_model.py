"""One of the endpoint's models, as a gateway sees it."""

import asyncio
from dataclasses import asdict
from typing import Self

from shoal.actors.registry import Registry
from shoal.engine.messages import Limits
from shoal.frontend.chat.chat import Chat
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import model_folder
from shoal.protocols.fields import Json
from shoal.router.config import RoutingConfig, ServedModelConfig
from shoal.router.routing.admission import Admission
from shoal.router.routing.lora_catalog import LoraCatalog
from shoal.router.routing.prefix_lookup import PrefixLookup
from shoal.router.routing.replica_client import ReplicaClient
from shoal.router.routing.replica_set import ReplicaSet
from shoal.router.routing.request_router import RequestRouter


class ServedModel:
    """Holds what a gateway has for one model: its tokenizer, replicas, router and queue."""

    def __init__(self, name: str, config: RoutingConfig, chat: Chat, replicas: ReplicaSet) -> None:
        self.name, self.config, self.replicas = name, config, replicas
        self.admission = Admission(replicas, config.max_queue)
        self._chat, self._lookup = chat, PrefixLookup()
        self.loras = LoraCatalog(replicas, config)
        replicas.spawn(self.loras.follow())
        self.router = RequestRouter(config, replicas, self._lookup)

    @classmethod
    async def load(cls, config: ServedModelConfig, application: str) -> Self:
        """Returns once it has replicas."""
        engine = config.engine
        replicas = ReplicaSet(config.routing, Registry(application, config.pool))
        folder = await asyncio.to_thread(model_folder, engine, weights=False)
        tokenizer = await asyncio.to_thread(Tokenizer.load, folder, engine.trust_remote_code)
        # All this is done while the replicas load. `chat` fills in their limits.
        frontend = InputProcessor(folder, tokenizer, Limits(0, 0), engine.seed)
        await asyncio.to_thread(frontend.prepare_grammars)
        chat = Chat(frontend, engine)
        await asyncio.to_thread(lambda: chat.call_format)
        await replicas.start()
        return cls(config.name, config.routing, chat, replicas)

    @property
    def chat(self) -> Chat:
        self._chat.processor.limits = self.replicas.limits  # they change with the replicas
        return self._chat

    async def status(self) -> Json:
        replicas, lookup = self.replicas, self._lookup
        store, failures = await asyncio.gather(lookup.status(replicas.newest), replicas.failures())
        return {
            "name": self.name,
            "max_model_len": replicas.limits.max_model_len,
            "tasks": replicas.limits.tasks,
            "takes_images": replicas.limits.takes_images,
            "loras": list(self.loras.adapters),
            "least_replicas": self.config.min_replicas,
            "least_prefill_replicas": self.config.min_prefill_replicas,
            "weight_version": replicas.weight_version,
            "kv_store": store,
            "replicas": [self._replica_status(replica) for replica in replicas.connected.values()],
            "failures": [{"model": self.name} | asdict(failure) for failure in failures],
        }

    def _replica_status(self, replica: ReplicaClient) -> Json:
        info, is_current = replica.info, replica.weight_version == self.replicas.weight_version
        adapters = self.loras.adapters
        return {
            "id": info.id,
            "model": self.name,
            "state": "ready" if is_current else "outdated",
            "role": info.role,
            "remote_prefills": replica.remote_prefills,
            "prefill_fallbacks": replica.prefill_fallbacks,
            "weights_error": replica.weights_error,
            **asdict(replica.stats),
            "loras": [
                name for name, lora in adapters.items() if lora.digest in replica.stats.loras
            ],
            "device": info.device,
            "kernels": info.ranks[0].kernels,
            "weight_bytes": sum(worker.weight_bytes for worker in info.ranks + info.experts),
            "kv_pool_bytes": sum(rank.kv_pool_bytes for rank in info.ranks),
            "ranks": info.ranks,
            "experts": info.experts,
            "expert_load": replica.expert_load,
        }
