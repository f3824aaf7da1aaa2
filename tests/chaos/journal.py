"""What the load asked for and what it was told. The checker trusts this, and nothing that the product computes."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

TENANT = "chaos"
REQUESTS, RECEIPTS = "credit.requested", "credit.receipts"
FINAL = ("fulfilled", "refused", "denied")


@dataclass(slots=True, kw_only=True)
class Sent:
    """One operation. `began` and `confirmed` are ticks of the journal's clock, shared by a whole request."""

    key: str
    data: dict
    number: int
    began: int
    confirmed: float = math.inf


@dataclass(slots=True, kw_only=True)
class Credit(Sent):
    due: tuple[str, ...]
    """The outcomes that would be right: `fulfilled`, or a refusal's code."""
    intent: str | None = None
    receipt: dict | None = None


@dataclass(slots=True, kw_only=True)
class SentStep(Sent):
    topic: str
    rolled_back: bool
    version: int = 1
    """The version of the consumer that added its message type."""


@dataclass(slots=True)
class SentPayout:
    """With the last that its caller was told."""

    proposal: dict
    status: str | None = None
    receipt: dict | None = None


@dataclass
class Journal:
    credits: dict[str, Credit] = field(default_factory=dict)
    steps: dict[str, SentStep] = field(default_factory=dict)
    payouts: dict[str, SentPayout] = field(default_factory=dict)
    tally: Counter = field(default_factory=Counter)
    violations: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _clock: count = field(default_factory=count)

    def tick(self):
        return next(self._clock)

    def violation(self, kind, detail):
        self.violations[kind].append(detail)


def outcome_of(receipt):
    return receipt.get("code", "fulfilled")
