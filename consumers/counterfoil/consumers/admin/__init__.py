"""What an operator can do. The command line is a thin layer over these functions."""

from counterfoil.consumers.admin.backlog import Status, group_sizes, read_so_far, status
from counterfoil.consumers.admin.dead_letters import (
    DeadLetterGroup,
    ParkedMessage,
    Selection,
    dead_letter_groups,
    dismiss_dead_letters,
    lane_head,
    list_parked,
    parked_copies,
    parked_record,
    retry_dead_letters,
    would_change,
)
from counterfoil.consumers.admin.deliveries import Handled, deliveries
from counterfoil.consumers.admin.finding import MAX_UNSENT_READ, Unsent, find_operations, listeners_of, unsent
from counterfoil.consumers.admin.pausing import pause, resume
from counterfoil.consumers.admin.points import AdminError, Point, parse_point
from counterfoil.consumers.admin.rebuilding import rebuild
from counterfoil.consumers.admin.replaying import Progress, replay
from counterfoil.consumers.admin.retiring import retire_consumer
from counterfoil.consumers.admin.seeking import Move, seek
from counterfoil.consumers.admin.stalls import Stall, find_stalls

__all__ = [
    "MAX_UNSENT_READ",
    "AdminError",
    "DeadLetterGroup",
    "Handled",
    "Move",
    "ParkedMessage",
    "Point",
    "Progress",
    "Selection",
    "Stall",
    "Status",
    "Unsent",
    "dead_letter_groups",
    "deliveries",
    "dismiss_dead_letters",
    "find_operations",
    "find_stalls",
    "group_sizes",
    "lane_head",
    "list_parked",
    "listeners_of",
    "parked_copies",
    "parked_record",
    "parse_point",
    "pause",
    "read_so_far",
    "rebuild",
    "replay",
    "resume",
    "retire_consumer",
    "retry_dead_letters",
    "seek",
    "status",
    "unsent",
    "would_change",
]
