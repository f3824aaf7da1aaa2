"""The answers that the library itself sends on a contract's `replies` topic."""

from typing import Any, ClassVar

import msgspec

from counterfoil.contracts.errors import ContractError
from counterfoil.contracts.message import Contract, Message, contract_of

# Leaves room for the notice's own fields under the size limit of a message.
MAX_ECHO_BYTES = 900_000
MAX_REASON_CHARS = 2000


class Answer[RequestT: Message](Message):
    suffix: ClassVar[str]

    request: RequestT | None
    """The request as it was sent; None if it was unreadable or too large to echo."""

    @classmethod
    def __pydantic_init_subclass__(cls, **declared: Any) -> None:
        for request in cls.__pydantic_generic_metadata__["args"]:
            if isinstance(request, type):
                contract = contract_of(request)
                if contract.replies is None:
                    raise ContractError(f"{request.__name__} declares no replies= topic to carry a notice")
                cls.__contract__ = Contract(contract.type + cls.suffix, contract.replies)


class Receipt[RequestT: Message](Answer[RequestT]):
    """`Receipt[Payout]`: the provider applied this effect."""

    suffix = ".applied"

    result: dict[str, Any]


class Notice[RequestT: Message](Answer[RequestT]):
    code: str
    reason: str


class Refusal[RequestT: Message](Notice[RequestT]):
    """`Refusal[CreditRequested]`: the operation's final outcome, and it was no."""

    suffix = ".refused"


class Conflict[RequestT: Message](Notice[RequestT]):
    """`Conflict[CreditRequested]`: this payload reused an identity. It is not the operation's outcome."""

    suffix = ".conflict"


def notice_data(code: str, reason: str, request: bytes | None) -> bytes:
    """A notice's JSON. `request` must be valid JSON: it is echoed byte for byte."""
    return msgspec.json.encode({"code": code, "reason": reason[:MAX_REASON_CHARS], "request": _echo(request)})


def receipt_data(result: bytes, request: bytes) -> bytes:
    return msgspec.json.encode({"result": msgspec.Raw(result), "request": _echo(request)})


def _echo(request: bytes | None) -> msgspec.Raw | None:
    return msgspec.Raw(request) if request is not None and len(request) <= MAX_ECHO_BYTES else None
