"""Renders the OpenAPI document as the `/docs` page.

The page shares an origin with the console's session, so it has no script and loads nothing.
"""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from html import escape
from typing import Any

from fastapi.responses import HTMLResponse

type _Node = Mapping[str, Any]

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
nav ul { columns: 22rem; padding: 0; list-style: none; }
section { margin-top: 1.5rem; border-top: 1px solid #8886; }
section:target h3 { background: #8883; }
h3, code, nav li { font-family: ui-monospace, monospace; }
code, nav li { font-size: 0.9em; }
table { width: 100%; margin: 0.75rem 0; border-collapse: collapse; table-layout: fixed; }
caption { font-weight: 600; text-align: left; }
td { padding: 0.25rem 1rem 0.25rem 0; border-top: 1px solid #8883; vertical-align: top; }
td:first-child { width: 25%; }
small { opacity: 0.75; }
"""
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_STRUCTURAL_KEYWORDS = frozenset(
    ("$ref", "anyOf", "oneOf", "items", "type", "title", "description", "properties", "required", "discriminator")
)


def render_reference_page(document: _Node) -> HTMLResponse:
    title = escape(f"{document['info']['title']} {document['info']['version']} API")
    operations = {
        escape(f"{method.upper()} {path}"): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    inline_schemas = {
        schema["title"]: schema
        for operation in operations.values()
        for node in (operation.get("requestBody", {}), *operation["responses"].values())
        for schema in _list_content_schemas(node)
        if _is_named_object(schema)
    }
    schemas = inline_schemas | document["components"]["schemas"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{_STYLE}</style><main><h1>{title}</h1>",
        '<p>Generated from <a href="openapi.json">openapi.json</a>.</p><nav><ul>',
        *(f'<li><a href="#{escape(value["operationId"])}">{route}</a></li>' for route, value in operations.items()),
        "</ul></nav><h2>Routes</h2>",
        *(part for route, operation in operations.items() for part in _render_operation(route, operation)),
        "<h2>Schemas</h2>",
        *(_render_schema(name, schema) for name, schema in sorted(schemas.items())),
        "</main></html>",
    ]
    return HTMLResponse("\n".join(parts), headers=_HEADERS)


def _render_operation(route: str, operation: _Node) -> Iterator[str]:
    yield f'<section id="{escape(operation["operationId"])}"><h3>{route}</h3><p>{_render_description(operation)}</p>'
    if operation.get("security"):
        yield "<p>Requires <code>Authorization: Bearer KEY</code>.</p>"
    parameter_rows = (
        (
            _render_name(parameter["name"], parameter.get("required", False)) + f" <small>{parameter['in']}</small>",
            _render_type(parameter["schema"]),
            _render_description(parameter),
        )
        for parameter in operation.get("parameters", ())
    )
    yield _render_table("Parameters", parameter_rows)
    if body := operation.get("requestBody"):
        yield _render_table("Body", [(_render_name("JSON", body["required"]), _render_content(body), "")])
    response_rows = (
        (escape(status), _render_content(response), _render_description(response))
        for status, response in operation["responses"].items()
    )
    yield _render_table("Responses", response_rows) + "</section>"


def _render_schema(name: str, schema: _Node) -> str:
    rows = (
        (_render_name(field, field in schema.get("required", ())), _render_type(value), _render_description(value))
        for field, value in schema.get("properties", {}).items()
    )
    return (
        f'<section id="schema-{escape(name)}"><h3>{escape(name)}</h3><p>{_render_description(schema)}</p>'
        f"{_render_table('Fields', rows) or _render_type(schema)}</section>"
    )


def _render_type(schema: _Node | bool) -> str:
    if isinstance(schema, bool):
        return "any" if schema else "nothing"
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        text = f'<a href="#schema-{name}">{name}</a>'
    elif alternatives := schema.get("anyOf") or schema.get("oneOf"):
        text = " or ".join(map(_render_type, alternatives))
    elif "items" in schema:
        text = f"array of ({_render_type(schema['items'])})"
    elif fields := schema.get("properties"):
        text = "{" + ", ".join(f"{escape(name)}: {_render_type(field)}" for name, field in fields.items()) + "}"
    else:
        text = escape(str(schema.get("type", "any")))
    constraints = [f"{name}: {json.dumps(value)}" for name, value in schema.items() if name not in _STRUCTURAL_KEYWORDS]
    return f"{text} <small>{escape(', '.join(constraints))}</small>" if constraints else text


def _render_content(node: _Node) -> str:
    return " or ".join(
        _render_type({"$ref": schema["title"]} if _is_named_object(schema) else schema)
        for schema in _list_content_schemas(node)
    )


def _list_content_schemas(node: _Node) -> list[_Node]:
    return [content.get("schema", {}) for content in node.get("content", {}).values()]


def _is_named_object(schema: _Node) -> bool:
    return "title" in schema and "properties" in schema


def _render_name(name: str, is_required: bool) -> str:
    return f"<code>{escape(name)}</code>" + (" <small>required</small>" if is_required else "")


def _render_description(node: _Node) -> str:
    """Escape the node's description, and render text between backticks as code."""
    pieces = escape(node.get("description", "")).split("`")
    return "".join(f"<code>{piece}</code>" if index % 2 else piece for index, piece in enumerate(pieces))


def _render_table(caption: str, rows: Iterable[tuple[str, str, str]]) -> str:
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return body and f"<table><caption>{caption}</caption>{body}</table>"
