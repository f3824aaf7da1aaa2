"""What a call or a look-up can tell. The one other outcome is `Refused`."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from counterfoil.consumers.errors import Refused

Result = BaseModel | Mapping[str, object] | None

MAX_WATCH_S = 366 * 86_400
MAX_RETRY_AFTER_S = 86_400


@dataclass(frozen=True, slots=True)
class Applied:
    result: Result = None
    watch_s: float = 0
    """For how long the provider can still report `Failed`. The effect is looked up during that period."""

    def __post_init__(self) -> None:
        if not 0 <= self.watch_s <= MAX_WATCH_S:
            raise ValueError(f"watch_s must be from 0 to {MAX_WATCH_S}, got {self.watch_s}")


@dataclass(frozen=True, slots=True)
class Pending:
    """The provider has accepted the request and has not finished it. It is looked up, and never sent again."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Failed:
    """The provider accepted a request with this key, and reports that it failed permanently.

    `Refused` is about one request. This is about the key, so it also settles earlier sends.
    """

    reason: str
    code: str = "failed"


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The provider's record for this key differs from the effect, such as in its amount. The effect is held."""

    reason: str


@dataclass(frozen=True, slots=True)
class NotSent:
    """The provider certainly did not process this request, as after HTTP 429. It is retried and not counted."""

    reason: str
    retry_after_s: float = 0
    """The minimum delay before the retry. A value above `MAX_RETRY_AFTER_S` counts as that."""

    def __post_init__(self) -> None:
        if not self.retry_after_s >= 0:
            raise ValueError(f"retry_after_s must be at least 0, got {self.retry_after_s}")


@dataclass(frozen=True, slots=True)
class NotApplied:
    """The provider confirms that it has not applied this key, and that no request already sent still can."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Indeterminate:
    """The look-up was answered, and proves nothing. Not found on a replica that may lag is this."""

    reason: str


@dataclass(frozen=True, slots=True)
class Unknown:
    """The call or the look-up got no usable answer."""

    reason: str


CommonOutcome = Applied | Pending | Failed | Mismatch | NotSent | Unknown
"""The outcomes that both a call and a look-up can have."""
Outcome = CommonOutcome | Refused | NotApplied | Indeterminate
