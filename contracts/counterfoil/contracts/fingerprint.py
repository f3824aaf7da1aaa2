"""Tells a duplicate from a conflict by the JSON as sent, never by a consumer's model of it."""

from collections.abc import Set
from decimal import Decimal
from hashlib import sha256

import msgspec

from counterfoil.contracts.errors import Unreadable

MAX_JSON_DEPTH = 200

_DIGEST_BYTES = 32
_MAX_WRITTEN_ZEROS = 40
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_TOO_DEEP = f"the data is nested more than {MAX_JSON_DEPTH} levels deep"


def _exact_number(text: str) -> msgspec.Raw:
    # Through a float, two different amounts could share a fingerprint.
    sign, digits, exponent = Decimal(text).as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return msgspec.Raw(b"0")
    scale = int(exponent) + len(digits) - len(significant)
    tail = "0" * scale if 0 <= scale <= _MAX_WRITTEN_ZEROS else f"e{scale}"
    return msgspec.Raw(f"{'-' * sign}{significant}{tail}".encode())


_parse = msgspec.json.Decoder(float_hook=_exact_number).decode
_canonical = msgspec.json.Encoder(order="sorted").encode


def fingerprint(data: bytes, incidental: Set[str] = frozenset()) -> bytes:
    """SHA-256 of the canonical JSON less its incidental fields, or `Unreadable`.

    Where fields were left out, the digest of the whole follows. So the same bytes remain
    a duplicate even after a contract changes which fields it calls incidental.
    """
    digest = _hash_canonical_json(data, incidental)
    # The parser's own limit depends on the Python version and on the stack size.
    if len(data) > 2 * MAX_JSON_DEPTH and _exceeds_max_depth(data):
        raise Unreadable(_TOO_DEEP)
    return digest


def fingerprint_unreadable(data: bytes | None, incidental: Set[str] = frozenset()) -> bytes:
    """Return the fingerprint of a payload that was rejected as `Unreadable`.

    For JSON deeper than `MAX_JSON_DEPTH`, the inbox may hold the canonical digest or the raw one, depending
    on the recursion limit of the process that stored it. The result contains both, so it matches either.
    """
    try:
        return _hash_canonical_json(data or b"", incidental)[:_DIGEST_BYTES] + raw_fingerprint(data)
    except Unreadable:
        return raw_fingerprint(data)


def _exceeds_max_depth(data: bytes) -> bool:
    """Return whether `data`, which must be valid JSON, nests more than `MAX_JSON_DEPTH` arrays and objects."""
    # Counts the opening brackets. replace() searches with memchr, which is several times faster than count().
    if len(data) - len(data.replace(b"[", b"").replace(b"{", b"")) <= MAX_JSON_DEPTH:
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Removing adjacent quotes leaves only the strings that contain a bracket, which keeps the split short.
    structure = data.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    for _ in range(MAX_JSON_DEPTH):
        # Each pass removes the innermost level.
        brackets = brackets.replace(b"[]", b"")
        if not brackets:
            return False
    return True


def _hash_canonical_json(data: bytes, incidental: Set[str]) -> bytes:
    try:
        document = _parse(data)
        whole = sha256(_canonical(document)).digest()
        if not incidental or not isinstance(document, dict) or incidental.isdisjoint(document):
            return whole
        essential = {name: value for name, value in document.items() if name not in incidental}
        return sha256(_canonical(essential)).digest() + whole
    except RecursionError:
        raise Unreadable(_TOO_DEEP) from None
    except UnicodeError:
        raise Unreadable("the data is not valid UTF-8") from None
    except (msgspec.DecodeError, ValueError, ArithmeticError) as error:
        raise Unreadable(f"the data is not valid JSON: {error}") from None


def raw_fingerprint(data: bytes | None) -> bytes:
    """The fingerprint of data that is not JSON. No JSON text starts with NUL, so the two never meet."""
    return sha256(b"\0" if data is None else b"\0\0" + data).digest()


def tombstone_fingerprint(key: bytes) -> bytes:
    return sha256(b"\0\1" + key).digest()


def same_payload(first: bytes, second: bytes) -> bool:
    return first[:_DIGEST_BYTES] == second[:_DIGEST_BYTES] or first[-_DIGEST_BYTES:] == second[-_DIGEST_BYTES:]
