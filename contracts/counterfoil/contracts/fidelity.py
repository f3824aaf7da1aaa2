"""Finds the fields that pydantic would quietly write as something other than what was given."""

from collections.abc import Iterator, Mapping
from typing import Any

from counterfoil.contracts.core_schema import get_fields, list_children

_SECRET = "is a secret, which would be sent as asterisks: use str, or give it a serializer"
_SET = "is a set, whose order differs between processes, so a resend would be a conflict: use a list or a tuple"


def unfaithful_fields(schema: Any, path: str, by_name: bool = False) -> Iterator[str]:
    """One complaint for each such field in a core schema, at any depth."""
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from unfaithful_fields(each, path, by_name)
    if not isinstance(schema, Mapping):
        return
    if serializer := schema.get("serialization", {}).get("function"):
        if not (getattr(serializer, "__module__", None) or "").startswith("pydantic."):
            # Its author has said how it is written.
            return
        if "secret" in serializer.__name__:
            yield f"{path} {_SECRET}"
    if schema["type"] in ("set", "frozenset"):
        yield f"{path} {_SET}"
    if "config" in schema:
        by_name = schema["config"].get("validate_by_name", False)
    if schema["type"] == "model":
        path = schema["cls"].__name__

    for name, field in get_fields(schema).items():
        written = field.get("serialization_alias", name)
        if field.get("serialization_exclude"):
            yield f"{path}.{name} is excluded, but every field must be sent"
        elif not _is_read_from(written, field.get("validation_alias", name)) and not (by_name and written == name):
            yield f"{path}.{name} is written as {written!r} but not read from it: use alias="
        yield from unfaithful_fields(field["schema"], f"{path}.{name}", by_name)

    yield from unfaithful_fields(list_children(schema), path, by_name)


def _is_read_from(written: str, alias: str | list[Any]) -> bool:
    """An alias is a name, a path, or a list of paths."""
    return alias in (written, [written]) or (isinstance(alias, list) and [written] in alias)
