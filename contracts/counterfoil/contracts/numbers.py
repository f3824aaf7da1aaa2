"""Keeps the digits of JSON numbers, which pydantic converts to a float before it builds a `Decimal` or an `int`."""

from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, Never

import msgspec

from counterfoil.contracts.core_schema import Schema, get_fields, iterate_schemas, list_children

_ANY_SCHEMA = {"type": "any"}
_MAX_EXACT_INTEGER = 2**53
_MAX_EXPANDED_EXPONENT = 400
# Later items of an array share one path, and so one schema lookup.
_MAX_INDEX = 256
_SEQUENCE_TYPES = frozenset({"list", "set", "frozenset", "deque", "generator", "tuple"})
_MAPPING_TYPES = frozenset({"dict", "frozendict", "ordered-dict", "counter"})
_PREPROCESSOR_TYPES = frozenset({"function-before", "function-wrap", "function-plain"})
_ACTIVE_MEMBERS = {"definitions": "schema", "json-or-python": "json_schema"}
# Stands for a validator that gets the raw value before a decimal does, and can move it to another field.
_PREPROCESSOR = "preprocessor"

type Path = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class _FloatLiteral:
    text: str


class _FloatLiteralError(Exception):
    pass


def _reject_float(text: str) -> Never:
    raise _FloatLiteralError


_parse_without_floats = msgspec.json.Decoder(float_hook=_reject_float).decode
_parse = msgspec.json.Decoder(float_hook=_FloatLiteral).decode


def has_exact_number_field(schema: Schema) -> bool:
    """Return whether `schema` has a `Decimal`, or an `int` that accepts a number with a fraction or an exponent."""
    return any(
        node["type"] == "decimal" or (node["type"] == "int" and not node.get("strict"))
        for node in iterate_schemas(schema)
    )


class NumberQuoter:
    """Rewrites as strings the numbers that a `Decimal` or `int` of `schema` would otherwise read through a float."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._definitions = {node["ref"]: node for node in iterate_schemas(schema) if "ref" in node}
        self._has_decimal = any(node["type"] == "decimal" for node in iterate_schemas(schema))
        self._get_types = lru_cache(maxsize=4096)(self._find_types)

    def quote_numbers(self, data: bytes) -> bytes:
        """Return the JSON to validate in place of `data`. Invalid JSON is returned unchanged."""
        try:
            try:
                _parse_without_floats(data)
            except _FloatLiteralError:
                return msgspec.json.encode(self._rewrite_value(_parse(data), ()))
        except ValueError, ArithmeticError, RecursionError, msgspec.DecodeError:
            pass
        return data

    def _rewrite_value(self, value: Any, path: Path) -> Any:
        if type(value) is dict:
            return {name: self._rewrite_value(member, (*path, name)) for name, member in value.items()}
        if type(value) is list:
            return [self._rewrite_value(item, (*path, min(index, _MAX_INDEX))) for index, item in enumerate(value)]
        return self._rewrite_number(value.text, path) if type(value) is _FloatLiteral else value

    def _rewrite_number(self, text: str, path: Path) -> str | msgspec.Raw:
        shortest = repr(approximation := float(text))
        is_large = abs(approximation) >= _MAX_EXACT_INTEGER
        # pydantic converts the float 25.0 to Decimal("25").
        if shortest == text and not is_large and not text.endswith(".0"):
            return msgspec.Raw(text.encode())
        number, types = Decimal(text), self._get_types(path)
        is_rounded = number != Decimal(shortest)
        # A number that loses only trailing zeros is quoted only where nothing but a decimal can receive it.
        if types == {"decimal"} or (is_rounded and ("decimal" in types or types == {_PREPROCESSOR})):
            return text
        if types - {_PREPROCESSOR} == {"int"} and (is_rounded or is_large):
            return format(number, "f") if abs(number.adjusted()) <= _MAX_EXPANDED_EXPONENT else text
        return msgspec.Raw(text.encode())

    def _find_types(self, path: Path) -> set[str]:
        """Return the type of each schema that can receive the number at `path`, in any branch of a union."""
        types: set[str] = set()
        pending, visited = [(self._schema, path)], set()
        while pending:
            schema, path = pending.pop()
            # The branches of a recursive union would otherwise multiply at every level.
            if (id(schema), len(path)) in visited:
                continue
            visited.add((id(schema), len(path)))
            kind = schema["type"]
            if kind in _PREPROCESSOR_TYPES and self._has_decimal:
                types.add(_PREPROCESSOR)
            if kind == "definition-ref":
                pending.append((self._definitions[schema["schema_ref"]], path))
            elif kind in _ACTIVE_MEMBERS:
                pending.append((schema[_ACTIVE_MEMBERS[kind]], path))
            elif kind in _MAPPING_TYPES or kind in _SEQUENCE_TYPES:
                pending += [(_get_item_schema(schema, path[0]), path[1:])] if path else []
            elif kind == "model-fields" or get_fields(schema):
                pending += _match_fields(schema, path)
            elif children := list_children(schema):
                pending += ((child, path) for child in children)
            elif kind == "any" or not path:
                types.add(kind)
        return types


def _match_fields(schema: Schema, path: Path) -> list[tuple[Schema, Path]]:
    """Return the schema of each field that is read from the start of `path`, with the remainder of `path`."""
    matches = [
        (field["schema"], path[len(prefix) :])
        for index, (name, field) in enumerate(get_fields(schema).items())
        # A named tuple is read from an array as well.
        for prefix in ((name,), (index,), *_list_alias_paths(field.get("validation_alias")))
        if path[: len(prefix)] == prefix
    ]
    return [(schema["extras_schema"], path[1:])] if path and not matches and "extras_schema" in schema else matches


def _get_item_schema(container: Schema, key: str | int) -> Schema:
    items: Schema | list[Schema] = container.get("values_schema") or container.get("items_schema") or _ANY_SCHEMA
    return items[min(key, len(items) - 1) if isinstance(key, int) else 0] if isinstance(items, list) else items


def _list_alias_paths(alias: str | list[Any] | None) -> list[Path]:
    """An alias is a name, a path, or a list of paths."""
    if not isinstance(alias, list):
        return [] if alias is None else [(alias,)]
    return [tuple(path) for path in alias] if isinstance(alias[0], list) else [tuple(alias)]
