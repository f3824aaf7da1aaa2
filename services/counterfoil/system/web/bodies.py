"""Reads JSON bodies within limits, and writes them."""

import asyncio
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError

from counterfoil.gateway import Invalid
from counterfoil.system.web.memory import reserve_memory
from counterfoil.system.web.problems import Problem, invalid

MAX_BODY_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_DIGITS = 100
MAX_VALUES = 100_000
BODY_DEADLINE_S = 30

# A body of this size costs about as much as its connection does, so it reserves no memory.
_SMALL_BODY_BYTES = 4096
# The worst cases in CPython: a string with one character outside the BMP, and an object with one member.
_MEMORY_PER_BODY_BYTE = 8
_MEMORY_PER_VALUE = 250

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
# As signed bytes, an opening bracket becomes 1 and a closing one -1.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRING = re.compile(rb'"[^"]*"?')


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def read_body[M: BaseModel](request: Request, model: type[M], limit_bytes: int = MAX_BODY_BYTES) -> M:
    """No body at all is an empty object."""
    try:
        return model.model_validate(await _parse(request, await _read(request, limit_bytes) or bytearray(b"{}")))
    except ValidationError as error:
        problem = invalid(Invalid.from_validation_error(error))
    # Raised outside the handler, so that its context does not retain the document and every error in it.
    raise problem


async def read_document(request: Request) -> object:
    return await _parse(request, await _read(request, MAX_BODY_BYTES))


async def _read(request: Request, limit_bytes: int) -> bytearray:
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    if declared <= limit_bytes:
        max_size = limit_bytes if "transfer-encoding" in request.headers else declared
        if max_size > _SMALL_BODY_BYTES:
            await reserve_memory(request.scope, "received", max_size)
        try:
            async with asyncio.timeout(BODY_DEADLINE_S):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit_bytes:
                        break
        except TimeoutError:
            raise Problem(408, "slow_body", f"the body took over {BODY_DEADLINE_S} s to arrive") from None
    if max(declared, len(body)) > limit_bytes:
        raise Problem(413, "too_large", f"the body is larger than this route's limit of {limit_bytes:,} bytes")
    return body


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise Problem(400, "duplicate_field", f"the field {name!r:.100} appears twice in one object")
    return members


def _fraction(number: str) -> float:
    """A fraction goes through a float, and must come out as the number that was sent."""
    value = float(number)
    if not math.isfinite(value) or len(number) > MAX_DIGITS:
        raise ValueError(f"{number:.20} is out of range")
    if repr(value) != number and Decimal(repr(value)) != Decimal(number):
        raise Problem(400, "inexact_number", "a number has more digits than a float keeps: send it as a string")
    return value


def _integer(number: str) -> int:
    if len(number) > MAX_DIGITS:
        raise ValueError(f"{number:.20} is out of range")
    return int(number)


_decode = json.JSONDecoder(
    object_pairs_hook=_unambiguous, parse_constant=_fraction, parse_float=_fraction, parse_int=_integer
).decode


async def _parse(request: Request, body: bytearray) -> object:
    if len(body) > _SMALL_BODY_BYTES:
        size_bytes = _MEMORY_PER_BODY_BYTE * len(body) + _MEMORY_PER_VALUE * _check_structure(body)
        await reserve_memory(request.scope, "parsed", size_bytes)
    elif body.count(b"{") + body.count(b"[") > MAX_DEPTH:
        _check_structure(body)
    try:
        return _decode(body.decode())
    except (ValueError, ArithmeticError) as error:
        detail = f"the body is not JSON in UTF-8: {error}"
    # Raised outside the handler, since the decoder's error refers to a copy of the body.
    raise Problem(400, "malformed_json", detail)


def _check_structure(body: bytearray) -> int:
    """Enforce `MAX_DEPTH` and `MAX_VALUES` without building any value, and return the number of values.

    Values are counted as the commas and opening brackets outside strings, so an empty array or object counts twice.
    """
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Removing two adjacent quotes moves no other byte into or out of a string.
    structure = bytes(body.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b""))
    # A value has at most two strings: its name and itself. Checked first, as the substitution allocates for each.
    if (value_count := structure.count(b'"') // 4) <= MAX_VALUES:
        structure = _STRING.sub(b"", structure)
        depth_changes = structure.translate(_DEPTH_CHANGES, b",")[: 2 * MAX_VALUES]
        if max(accumulate(memoryview(depth_changes).cast("b")), default=0) > MAX_DEPTH:
            raise Problem(400, "too_deep", f"the body is nested more than {MAX_DEPTH} levels deep")
        value_count = sum(map(structure.count, b",[{"))
    if value_count > MAX_VALUES:
        raise Problem(413, "too_large", f"the body has more than {MAX_VALUES:,} JSON values")
    return value_count
