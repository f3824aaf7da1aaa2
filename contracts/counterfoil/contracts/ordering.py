"""The header with which a relay records its send order, so that a consumer can merge partitions."""

import re
from functools import lru_cache
from typing import NamedTuple

ORDER_HEADER = "counterfoil_order"

_ROUTING = re.compile(rb"([0-9a-f]{1,32})\.([0-9]{1,9})\.([1-9][0-9]{0,8})")


class Routing(NamedTuple):
    """Which outbox sent a record, and how its relay chose the partition.

    `resize_count` is the number of partition count changes that the outbox had seen, in any of its topics.
    `partition_count` is that of the record's topic.
    """

    outbox_id: str
    resize_count: int
    partition_count: int


def build_order_header(routing: Routing, sequence: int) -> tuple[str, bytes]:
    """Return the header, whose value is ASCII because some consumers cannot read a binary one.

    `sequence` rises in the relay's send order. Records with one key and different topics never share it.
    """
    return ORDER_HEADER, f"{routing.outbox_id}.{routing.resize_count}.{routing.partition_count}:{sequence:x}".encode()


@lru_cache(maxsize=1024)
def parse_routing(prefix: bytes) -> Routing | None:
    """Parse the part of a header value before the colon. Return None if it is malformed."""
    match = _ROUTING.fullmatch(prefix)
    return Routing(match[1].decode(), int(match[2]), int(match[3])) if match else None


def parse_order_header(value: bytes) -> tuple[Routing | None, int]:
    """Return the routing and the sequence, or `(None, 0)` if `value` is malformed."""
    prefix, _, sequence = value.partition(b":")
    try:
        return parse_routing(prefix), int(sequence, 16)
    except ValueError:
        return None, 0
