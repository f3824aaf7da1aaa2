from dataclasses import dataclass, field

from counterfoil.contracts import CounterfoilError

MAX_FAULTS = 50
_QUOTED_CHARS = 60


class Fault(CounterfoilError):
    """Something in the file that a person must mend. Its text names the value and the fix."""

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(slots=True)
class FaultList:
    """Counts every fault, and keeps the first `MAX_FAULTS`."""

    faults: list[Fault] = field(default_factory=list)
    fault_count: int = 0

    def add_fault(self, problem: str, row: int | None) -> None:
        self.fault_count += 1
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(Fault(problem, row))


def quoted(cell: str) -> str:
    """Short, and with invisible characters spelled out."""
    return repr(cell if len(cell) <= _QUOTED_CHARS else f"{cell[:_QUOTED_CHARS]}...")
