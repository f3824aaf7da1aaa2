"""Where in a neighbour's record its operation key or tenant is found."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from counterfoil.consumers.delivery import Record
from counterfoil.consumers.errors import ListenerError
from counterfoil.contracts import Unreadable
from counterfoil.contracts.envelope import check_attribute, read_attribute

Source = Callable[[Record, bytes | None], str]
"""Given the record and its unwrapped JSON. Raises `Unreadable` if the value is not there."""

NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)

# Members stay as they were written, so that no amount passes through a float.
members_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
text_or_integer: Callable[[bytes | msgspec.Raw], str | int] = msgspec.json.Decoder(str | int).decode


@dataclass(frozen=True, slots=True)
class FromHeader:
    name: str

    def __call__(self, record: Record, data: bytes | None) -> str:
        values = {value for name, value in record.headers if name == self.name}
        if len(values) > 1:
            raise Unreadable(f"the {self.name} header appears twice, with different values")
        return read_attribute({self.name: values.pop()} if values else {}, self.name)


class FromField:
    """A text or integer member of the JSON. `FromField("meta", "id")` looks inside an object."""

    def __init__(self, name: str, /, *inner: str) -> None:
        self._path = (name, *inner)
        self._what = f"the field {'.'.join(self._path)}"

    def __call__(self, record: Record, data: bytes | None) -> str:
        value: bytes | msgspec.Raw = data or b""
        try:
            for name in self._path:
                value = members_of(value)[name]
            return check_attribute(self._what, str(text_or_integer(value)))
        except (KeyError, *NOT_JSON):
            raise Unreadable(f"{self._what} is missing, or is neither text nor an integer") from None


class FromOffset:
    """The record's place. Reading it again is a duplicate, but sending it again is a new operation."""

    def __call__(self, record: Record, data: bytes | None) -> str:
        # A topic that is made again reuses its offsets, but not their times.
        return f"{record.topic}[{record.partition}]@{record.offset} {record.timestamp}"


def check_source(what: str, source: Source) -> Source:
    if isinstance(source, type) or not callable(source):
        raise ListenerError(f'{what}= takes FromHeader("name"), FromField("name") or FromOffset(), got {source!r:.80}')
    return source


def tombstone_operation(source: Source | None, record: Record) -> str:
    """For a null value that carries no identity. Its key will not do: a key can be erased, made and erased again."""
    if source is None:
        raise Unreadable("the value is null and has no identity: to take it, give the decoder tombstones=FromOffset()")
    return source(record, None)
