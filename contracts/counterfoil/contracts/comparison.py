"""Compares a model with the one that is parsed from its JSON."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel

_SCALAR_TYPES = frozenset({str, int, bool, float, bytes, Decimal, UUID, type(None)})


class Difference(NamedTuple):
    """`path` has field names and indexes only, because a mapping's keys are part of the payload."""

    path: str
    sent_type: type
    received_type: type


def find_difference(sent: Any, received: Any) -> Difference | None:
    """Return the first value that differs, or None.

    Unlike `==`, it ignores private attributes and a model's own `__eq__`, and tells apart equal members of two enums.
    """
    sent_type, received_type = type(sent), type(received)
    if sent_type is received_type and sent_type in _SCALAR_TYPES and sent == received:
        return None
    if isinstance(sent, list | tuple | deque):
        if isinstance(sent, received_type) and len(sent) == len(received):
            for index, item in enumerate(sent):
                if difference := find_difference(item, received[index]):
                    return difference._replace(path=f"[{index}]{difference.path}")
            return None
    elif hasattr(sent_type, "__pydantic_generic_metadata__"):
        if isinstance(received, BaseModel) and _get_origin(sent_type) is _get_origin(received_type):
            return _compare_attributes(sent, received, sent_type.__pydantic_fields__) or _compare_extras(sent, received)
    elif isinstance(sent, Mapping):
        if isinstance(received, Mapping) and sent.keys() == received.keys():
            return _compare_mappings(sent, received)
    elif dataclasses.is_dataclass(sent_type):
        if sent_type is received_type:
            return _compare_attributes(sent, received, [field.name for field in dataclasses.fields(sent)])
    elif _is_same_value(sent, received):
        return None
    return Difference("", sent_type, received_type)


def _get_origin(model: type[BaseModel]) -> type[BaseModel]:
    return model.__pydantic_generic_metadata__["origin"] or model


def _compare_attributes(sent: object, received: object, names: Iterable[str]) -> Difference | None:
    # Not getattr(), which warns about a deprecated field. A dataclass with slots has no __dict__.
    sent_values, received_values = getattr(sent, "__dict__", {}), getattr(received, "__dict__", {})
    for name in names:
        sent_value = sent_values[name] if name in sent_values else getattr(sent, name)
        received_value = received_values[name] if name in received_values else getattr(received, name)
        difference = find_difference(sent_value, received_value)
        if difference and not _is_enum_default(sent, name, sent_value, received_value):
            return difference._replace(path=f".{name}{difference.path}")
    return None


def _is_enum_default(sent: object, name: str, sent_value: object, received_value: object) -> bool:
    """Return whether the values differ only because pydantic does not apply `use_enum_values` to a default."""
    return (
        isinstance(sent, BaseModel)
        and isinstance(sent_value, Enum)
        and sent.model_config.get("use_enum_values", False)
        and name not in sent.model_fields_set
        and find_difference(sent_value.value, received_value) is None
    )


def _compare_extras(sent: BaseModel, received: BaseModel) -> Difference | None:
    if sent.__pydantic_extra__ or received.__pydantic_extra__:
        return find_difference(sent.__pydantic_extra__, received.__pydantic_extra__)
    return None


def _compare_mappings(sent: Mapping[Any, Any], received: Mapping[Any, Any]) -> Difference | None:
    received_keys = {key: key for key in received}
    for key, value in sent.items():
        if difference := find_difference(key, received_keys[key]) or find_difference(value, received[key]):
            return difference._replace(path=f"[...]{difference.path}")
    return None


def _is_same_value(sent: Any, received: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(received, datetime):
        # In the hour that a time zone repeats or skips, == is false for every datetime of another zone.
        is_same_offset = sent.utcoffset() == received.utcoffset()
        return is_same_offset and sent.replace(tzinfo=None) == received.replace(tzinfo=None)
    if isinstance(sent, Enum) and isinstance(received, Enum):
        return sent is received
    if sent == received:
        return True
    if type(sent) is not type(received):
        return False
    if isinstance(sent, float | Decimal):
        return Decimal(sent).is_nan() and Decimal(received).is_nan()
    # An instance of a class with no __eq__ is compared by its attributes.
    has_equality = any("__eq__" in vars(base) for base in type(sent).__mro__[:-1])
    state = None if has_equality else sent.__getstate__()
    return state is not None and find_difference(state, received.__getstate__()) is None
