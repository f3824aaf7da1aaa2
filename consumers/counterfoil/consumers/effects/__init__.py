"""Calls to the outside, which no transaction can wrap. One with no answer is unknown, not failed."""

from counterfoil.consumers.effects.declaration import Effect, Terms
from counterfoil.consumers.effects.desk import Desk, Overseer, Task, open_desk
from counterfoil.consumers.effects.holds import (
    OVERDUE_AFTER_S,
    Call,
    Evidence,
    Hold,
    calls_of,
    count_holds,
    evidence_of,
    list_holds,
    overdue_effects,
)
from counterfoil.consumers.effects.outcomes import (
    Applied,
    Failed,
    Indeterminate,
    Mismatch,
    NotApplied,
    NotSent,
    Outcome,
    Pending,
    Unknown,
)
from counterfoil.consumers.effects.progress import Progress, Withheld
from counterfoil.consumers.effects.provider import Attempt, Provider
from counterfoil.consumers.effects.scheduling import effect_id, effect_row, insert_effects, schedule
from counterfoil.consumers.effects.send_log import SendLog, close_unlogged_period, open_unlogged_period
from counterfoil.consumers.effects.send_log_topic import SEND_LOG_TOPIC
from counterfoil.consumers.effects.workers import Dispatcher, Scanner
from counterfoil.contracts import Receipt

__all__ = [
    "OVERDUE_AFTER_S",
    "SEND_LOG_TOPIC",
    "Applied",
    "Attempt",
    "Call",
    "Desk",
    "Dispatcher",
    "Effect",
    "Evidence",
    "Failed",
    "Hold",
    "Indeterminate",
    "Mismatch",
    "NotApplied",
    "NotSent",
    "Outcome",
    "Overseer",
    "Pending",
    "Progress",
    "Provider",
    "Receipt",
    "Scanner",
    "SendLog",
    "Task",
    "Terms",
    "Unknown",
    "Withheld",
    "calls_of",
    "close_unlogged_period",
    "count_holds",
    "effect_id",
    "effect_row",
    "evidence_of",
    "insert_effects",
    "list_holds",
    "open_desk",
    "open_unlogged_period",
    "overdue_effects",
    "schedule",
]
