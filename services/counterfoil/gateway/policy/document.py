"""The subset of YAML that a policy is written in: text, lists and mappings, each with its line.

Built from the parser's events, because a loader keeps the last of two equal keys and reads `NO` as false.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from counterfoil.gateway.policy.faults import PolicyError, invalid, quote

MAX_POLICY_BYTES = 1_000_000
_MAX_DEPTH = 10
_QUOTE_IT = 'Put quotes around a value that starts with a symbol, as in "*_refund".'


@dataclass(frozen=True, slots=True)
class Node:
    line: int
    """For a mapping's value, the line of its key."""
    value: str | list[Node] | dict[str, Node]
    quoted: bool = False


def read_document(data: bytes) -> Node:
    if len(data) > MAX_POLICY_BYTES:
        raise invalid(None, f"the file is over {MAX_POLICY_BYTES:,} bytes", "Merge rules with globs and lists.")
    try:
        # The parser would take UTF-16 as well, and `Policy.text` could not hold that.
        data.decode()
        return _only_document(yaml.parse(data, yaml.CBaseLoader))
    except UnicodeDecodeError as error:
        raise invalid(_line_at(data, error.start), "the file is not UTF-8", "Save it as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        cause = "there is a control character"
        raise invalid(_line_at(data, error.position), cause, "Remove it, and save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data) from None


def _only_document(events: Iterator[yaml.Event]) -> Node:
    next(events)
    if not isinstance(next(events), yaml.DocumentStartEvent):
        raise invalid(1, "the file is empty", "`counterfoil policy starter` prints a policy to begin with.")
    root = _node(next(events), events, depth=0)
    next(events)
    if isinstance(following := next(events), yaml.DocumentStartEvent):
        raise invalid(_line(following), "a second document starts here", "Remove the --- and keep one policy.")
    return root


def _node(event: yaml.Event, events: Iterator[yaml.Event], depth: int, key_line: int | None = None) -> Node:
    line = _line(event)
    if getattr(event, "anchor", None) or getattr(event, "tag", None):
        cause = "anchors (&), aliases (*) and tags (!) are not allowed"
        raise invalid(line, cause, f"Write the value out. {_QUOTE_IT}")
    if depth > _MAX_DEPTH:
        raise invalid(line, "this is nested deeper than anything in a policy", "Check the brackets and indentation.")
    if isinstance(event, yaml.ScalarEvent):
        return Node(key_line or line, event.value, quoted=event.style in ("'", '"'))
    if isinstance(event, yaml.SequenceStartEvent):
        return Node(key_line or line, [_node(item, events, depth + 1) for item in _until_end(events)])
    entries: dict[str, Node] = {}
    for key_event in _until_end(events):
        key = _node(key_event, events, depth + 1)
        if not isinstance(key.value, str):
            raise invalid(key.line, "a key must be text", "Check the brackets and indentation.")
        if key.value in entries:
            cause = f"{quote(key.value)} is already set on line {entries[key.value].line}"
            raise invalid(key.line, cause, "Keep one of them, or start the next rule or budget with a dash.")
        entries[key.value] = _node(next(events), events, depth + 1, key.line)
    return Node(key_line or line, entries)


def _until_end(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> PolicyError:
    lines = data.splitlines()
    # The context is where an unclosed quote or bracket began; for a block it is merely where the block did.
    began = error.context_mark if error.context and "block" not in error.context else None
    mark = began or error.problem_mark
    line = min(mark.line + 1, len(lines)) if mark else 1
    nearby = b"\n".join(lines[max(line - 2, 0) : line + 1])
    if b"```" in nearby:
        fix = "Remove the ``` lines that were copied with it."
    elif b"\t" in nearby:
        fix = "Indent with spaces, not tabs."
    elif error.context and any(word in error.context for word in ("alias", "anchor", "tag", "next token")):
        fix = _QUOTE_IT
    else:
        fix = "Check the indentation, that each key ends in a colon and a space, and that quotes and brackets close."
    return invalid(line, f"this is not YAML: {error.problem}", fix)


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _line_at(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1
