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
    chosen, update = [each for _, each in sorted(replicas.connected.items())], uuid.uuid4().hex
    if not replicas.ready:
        raise HttpError(503, "no replica is ready to check the weights", "no_replica")
    try:
        for replica in chosen:
            await ask_all([replica], WeightCommand(update, "reserve"))
        digest = await ask_all(chosen, WeightCommand(update, "stage", path))
        version = await replicas.record_weights(path, digest, drain_seconds)
        commit = WeightCommand(update, "commit", version=version)
        replies = await asyncio.gather(*(replica.ask(commit) for replica in chosen))
        # One that is lost now is replaced by one that reads the record.
        return version, [each.id for each, reply in zip(chosen, replies, strict=True) if reply]
    finally:
        for replica in chosen:
            replica.release(update)


async def ask_all(
    replicas: Sequence[ReplicaClient], command: WeightCommand, field: str = "path"
) -> str:
    """The digest that all give. Raises as soon as one refuses the `field`, or is lost."""

    async def agreement(replica: ReplicaClient) -> WeightReply:
        if not (reply := await replica.ask(command)):
            message = f"replica {replica.id} was lost, so nothing has changed"
            raise HttpError(503, message, "replica_lost")
        if reply.error:
            raise RequestError(field, f"replica {replica.id} refuses it: {reply.error}")
        return reply

    digests = {reply.digest for reply in await asyncio.gather(*map(agreement, replicas))}
    if len(digests) > 1:
        raise RequestError(field, f"the replicas have different files in {command.path}")
    return digests.pop()
