"""What a gateway and a replica say to each other, over one TCP connection for all requests.

A Ray call for each step would cost a tenth of the step. So Ray only introduces the two: the
gateway asks for the replica's `Card`, connects, and opens with the card's secret.
"""

import asyncio
import struct
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from shoal.engine.member import MemberCard
from shoal.engine.messages import ExpertLoad, Limits, Request, Stats, Update

_LENGTH = struct.Struct("<I")
T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    id: str
    host: str
    port: int
    secret: bytes
    limits: Limits
    device: str
    ranks: list[MemberCard]
    experts: list[MemberCard]


@dataclass(frozen=True)
class Orders:
    """From the gateway."""

    start: tuple[Request, ...] = ()
    abort: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """From the replica."""

    updates: list[Update]
    stats: Stats
    expert_load: ExpertLoad | None = None  # only when it has been read anew


def send(writer: asyncio.StreamWriter, message: Orders | Report) -> None:
    if not writer.is_closing():
        body = msgspec.msgpack.encode(message)
        writer.write(_LENGTH.pack(len(body)) + body)


async def receive(reader: asyncio.StreamReader, kind: type[T]) -> T | None:
    """The next message, or None once the other side has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return msgspec.msgpack.decode(await reader.readexactly(length), type=kind)
    except (asyncio.IncompleteReadError, OSError):
        return None
