"""Takes all of a model's replicas through a weight update, or none of them."""

import asyncio
import uuid
from collections.abc import Sequence

from shoal.actors.wire import WeightCommand, WeightReply, WeightVersion
from shoal.errors import RequestError
from shoal.protocols.errors import HttpError
from shoal.router.routing.replica_client import ReplicaClient
from shoal.router.routing.replica_set import ReplicaSet


async def update_weights(
    replicas: ReplicaSet, path: str, drain_seconds: float
) -> tuple[WeightVersion, list[str]]:
    """Returns once they have swapped: the new version, and the replicas that run it."""
    # Every gateway reserves in one order, so two updates can't each wait for the other.
    chosen, update = [replicas.ready[name] for name in sorted(replicas.ready)], uuid.uuid4().hex
    if not chosen:
        raise HttpError(503, "no replica is ready to check the weights", "no_replica")
    try:
        for replica in chosen:
            await _ask_all([replica], WeightCommand(update, "reserve"))
        staged = await _ask_all(chosen, WeightCommand(update, "stage", path))
        if len({reply.digest for reply in staged}) > 1:
            raise RequestError("path", f"the replicas have different files in {path}")
        version = await replicas.record_weights(path, staged[0].digest, drain_seconds)
        commit = WeightCommand(update, "commit", version=version)
        replies = await asyncio.gather(*(replica.ask(commit) for replica in chosen))
        # One that is lost now is replaced by one that reads the record.
        return version, [each.id for each, reply in zip(chosen, replies, strict=True) if reply]
    finally:
        for replica in chosen:
            replica.release(update)


async def _ask_all(replicas: Sequence[ReplicaClient], command: WeightCommand) -> list[WeightReply]:
    """Raises as soon as one refuses, or is lost."""

    async def agreement(replica: ReplicaClient) -> WeightReply:
        if not (reply := await replica.ask(command)):
            message = f"replica {replica.id} was lost, so the weights are as they were"
            raise HttpError(503, message, "replica_lost")
        if reply.error:
            raise RequestError("path", f"replica {replica.id} refuses it: {reply.error}")
        return reply

    return await asyncio.gather(*map(agreement, replicas))
