"""What a decoder is given, and what it answers."""

from collections.abc import Callable, Mapping
from traceback import format_exception_only

import msgspec

from counterfoil.consumers.delivery import Record
from counterfoil.contracts import DEFAULT_TENANT, Unreadable
from counterfoil.contracts.envelope import MAX_ATTRIBUTE_CHARS, check_attribute


class Decoded(msgspec.Struct, gc=False):
    type: str | None
    """A contract's type. None, with no data, stands for the topic's tombstone."""
    operation: str
    data: bytes | None
    """The message's JSON. None for a tombstone."""
    tenant: str = DEFAULT_TENANT
    key: bytes | None = None
    """A tombstone's key as text, where the record's key is wrapped."""
    headers: Mapping[str, bytes | None] | None = None
    """What `Delivery.header` finds before the record's own, such as a `ce_time`."""


Decoder = Callable[[Record], Decoded]
"""It must give the same answer for the same record every time. If it raises, the record is a dead letter."""


class Undecodable(Unreadable):
    """A record with no identity, and what is known of it all the same.

    It is skipped if the consumer ignores its `type`. Otherwise later messages of its `tenant` and key wait for it.
    """

    def __init__(self, reason: object, *, type: str | None = None, tenant: str = DEFAULT_TENANT) -> None:
        super().__init__(str(reason))
        self.type = None if type is None else check_attribute("the type", type)
        self.tenant = check_attribute("the tenant", tenant)


def guarded(decoder: Decoder) -> Decoder:
    """One that raises nothing but `Unreadable`, and answers nothing that the inbox could not store."""

    def decode(record: Record) -> Decoded:
        try:
            decoded = decoder(record)
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"the decoder raised {format_exception_only(error)[-1].strip()}") from None
        if not isinstance(decoded, Decoded):
            raise Unreadable(f"the decoder returned {type(decoded).__name__}, not Decoded")
        if not (isinstance(decoded.data, bytes | None) and isinstance(decoded.key, bytes | None)):
            raise Unreadable("the decoder must give data and key as bytes or None")
        if decoded.headers is not None and not (
            isinstance(decoded.headers, Mapping) and all(isinstance(v, bytes | None) for v in decoded.headers.values())
        ):
            raise Unreadable("the decoder must give headers as a mapping to bytes")
        if decoded.type is not None:
            check_attribute("the type", decoded.type)
        check_attribute("the tenant", decoded.tenant)
        # CloudEvents' own identity is two attributes and a space.
        check_attribute("the operation key", decoded.operation, 2 * MAX_ATTRIBUTE_CHARS + 1)
        return decoded

    return decode
