"""Reads each kind of value that a policy holds."""

import re
from collections.abc import Collection, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase

from counterfoil.contracts import ContractError, currencies, parse_money
from counterfoil.gateway.policy.document import Node
from counterfoil.gateway.policy.faults import Fault, PolicyError, did_you_mean, invalid, quote
from counterfoil.gateway.policy.globs import Globs

MAX_FAULTS = 20
_MAX_GLOB_CHARS = 255
_LONGEST_EXPIRY = timedelta(days=365)
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NAME = re.compile(r"\w[\w.-]{0,63}")
# Commas, bars, spaces and curly quotes are nearly always a list or a regular expression, and would match nothing.
_ORDINARY_GLOB = re.compile(r"(?!!|.*:$)(?:[\w.:/@+*?-]|\[!?[\w.-]+\])+")


def entries(what: str, node: Node, known: Collection[str], required: Sequence[str]) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise invalid(node.line, f"{what} must be `key: value` lines", f"It takes {', '.join(known)}.")
    if unknown := [key for key in node.value if key not in known][:MAX_FAULTS]:
        raise PolicyError(
            *(
                Fault(node.value[key].line, f"{quote(key)} is not a key of {what}", _one_of(key, known))
                for key in unknown
            )
        )
    if missing := [key for key in required if key not in node.value]:
        raise invalid(node.line, f"{what} has no {' or '.join(missing)}", f"It needs {', '.join(required)}.")
    return node.value


def items(key: str, node: Node) -> list[Node]:
    if not isinstance(node.value, list):
        raise invalid(node.line, f"{key} must be a list", f"Start each with a dash, or write `{key}: []` for none.")
    return node.value


def text(key: str, node: Node) -> str:
    if not isinstance(node.value, str):
        raise invalid(node.line, f"{key} must be one value", "Remove the list or mapping, or put quotes around it.")
    if not node.value or (not node.quoted and node.value in ("~", "null", "Null", "NULL")):
        raise invalid(node.line, f"{key} has no value", "Give it one, or remove it.")
    return node.value


def name(key: str, node: Node) -> str:
    if not _NAME.fullmatch(value := text(key, node)):
        fix = "Use up to 64 letters, digits, '_', '.' and '-', beginning with a letter or digit."
        raise invalid(node.line, f"{quote(value)} cannot be {key}", fix)
    return value


def choice[Word: str](key: str, node: Node, words: Sequence[Word]) -> Word:
    value = text(key, node)
    if value not in words:
        raise invalid(node.line, f"{key} cannot be {quote(value)}", _one_of(value, words))
    return words[words.index(value)]


def money(key: str, node: Node) -> tuple[int, str]:
    try:
        return parse_money(text(key, node))
    except ContractError as error:
        raise invalid(node.line, str(error), f"Write it like `{key}: 1500.00 EUR`.") from None


def count(key: str, node: Node) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", value := text(key, node)):
        raise invalid(node.line, f"{key} cannot be {quote(value)}", "Write a whole number of at most 18 digits.")
    return int(value)


def duration(key: str, node: Node) -> timedelta:
    value = text(key, node)
    if parts := re.fullmatch(r"([0-9]{1,8}) ?([smhd])", value):
        length = timedelta(seconds=int(parts[1]) * _UNIT_S[parts[2]])
        if timedelta(0) < length <= _LONGEST_EXPIRY:
            return length
    fix = f"Write a whole number and one of s, m, h or d, from 1s to {_LONGEST_EXPIRY.days}d, such as 90m."
    raise invalid(node.line, f"{key} cannot be {quote(value)}", fix)


def globs(key: str, node: Node, *, free_text: bool = False, may_be_empty: bool = False) -> Globs:
    """One glob or a list. Where the names matched are `free_text`, quotes let a glob hold any visible character."""
    listed = node.value if isinstance(node.value, list) else [node]
    if not listed and not may_be_empty:
        raise invalid(node.line, f"{key} is an empty list, which matches nothing", "Fill it, or remove it.")
    return Globs([_glob(key, each, free_text) for each in listed], node.line)


def currency_globs(node: Node) -> Globs:
    found = globs("currency", node)
    for pattern in found.patterns:
        if not _is_currency(pattern):
            fix = f"Write {pattern.upper()}." if _is_currency(pattern.upper()) else "Use an ISO 4217 code, such as EUR."
            raise invalid(node.line, f"{quote(pattern)} matches no currency in use", fix)
    return found


def _is_currency(pattern: str) -> bool:
    return pattern in currencies() or any(fnmatchcase(code, pattern) for code in currencies())


def _glob(key: str, node: Node, free_text: bool) -> str:
    pattern = text(key, node)
    if len(pattern) > _MAX_GLOB_CHARS:
        raise invalid(node.line, f"a glob of {key} is over {_MAX_GLOB_CHARS} characters", "Shorten it with a *.")
    if pattern != pattern.strip() or not pattern.isprintable():
        cause = f"{quote(pattern)} has an invisible character, or a space at one end"
        raise invalid(node.line, cause, "Remove it.")
    if not _ORDINARY_GLOB.fullmatch(pattern) and not (free_text and node.quoted):
        fix = "Write several as [one, two]. The only wildcards are *, ? and [abc]."
        literally = " If it is meant as it stands, put straight quotes around it." if free_text else ""
        raise invalid(node.line, f"{quote(pattern)} does not look like one glob", fix + literally)
    if not free_text and (stray := re.search(r"[^\w*?!\[\]-]", pattern, re.ASCII)):
        cause = f"{quote(pattern)} can match nothing, because no name holds {quote(stray[0])}"
        raise invalid(node.line, cause, "Use ASCII letters, digits, '_' and '-', and * for any text.")
    for chars in re.findall(r"\[!?(.+?)\]", pattern):
        if any(first > last for first, last in re.findall(r"(.)-(.)", chars)):
            raise invalid(node.line, f"a range in {quote(pattern)} matches nothing", "Put its lower end first.")
    return pattern


def _one_of(given: str, known: Collection[str]) -> str:
    return did_you_mean(given, known) or f"Use one of {', '.join(known)}."
