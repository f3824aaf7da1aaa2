"""Reads pydantic core schemas."""

from collections.abc import Iterator, Mapping
from typing import Any

type Schema = Mapping[str, Any]

_CHILD_MEMBERS = (
    *("schema", "definitions", "items_schema", "keys_schema", "values_schema", "extras_schema", "steps"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "choices"),
)


def get_fields(schema: Schema) -> Mapping[str, Schema]:
    """Return the fields that `schema` itself declares, by name."""
    if schema["type"] in ("model-fields", "typed-dict"):
        return dict(schema["fields"])
    if schema["type"] in ("dataclass-args", "named-tuple"):
        return {field["name"]: field for field in schema["fields"]}
    return {}


def list_children(schema: Schema) -> list[Schema]:
    """Return the schemas directly inside `schema`, except those of its fields."""
    children: list[Any] = []
    for name in _CHILD_MEMBERS:
        if isinstance(member := schema.get(name), Mapping):
            children += member.values() if name == "choices" else [member]
        elif member:
            # A union's choice can be a pair of a schema and a label.
            children += (item[0] if isinstance(item, tuple) else item for item in member)
    if schema["type"] == "function-plain":
        # A PlainValidator replaces the annotated type's schema, which remains only in its serializer.
        children.append(schema.get("serialization", {}).get("schema"))
    return [child for child in children if isinstance(child, Mapping)]


def iterate_schemas(schema: Schema) -> Iterator[Schema]:
    """Yield `schema` and every schema inside it. References are not followed."""
    yield schema
    for child in (*list_children(schema), *(field["schema"] for field in get_fields(schema).values())):
        yield from iterate_schemas(child)
