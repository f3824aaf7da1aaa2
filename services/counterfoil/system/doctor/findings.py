from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "failure", "unchecked", "accepted"]


@dataclass(frozen=True, slots=True)
class Finding:
    """A failure voids a guarantee, or keeps the pipeline from running."""

    level: Level
    check: str
    subject: str
    detail: str
    fix: str | None = None


class Findings:
    """Adds those about one subject to a report."""

    def __init__(self, report: list[Finding], subject: str) -> None:
        self._report = report
        self._subject = subject

    def about(self, subject: str) -> Findings:
        return Findings(self._report, subject)

    def add(self, level: Level, check: str, detail: str, fix: str | None = None) -> None:
        self._report.append(Finding(level, check, self._subject, detail, fix))

    def expect(self, check: str, sound: bool, fact: str, *, risk: str, fix: str, otherwise: Level = "failure") -> bool:
        if sound:
            self.add("ok", check, fact)
        else:
            self.add(otherwise, check, f"{fact}: {risk}", fix)
        return sound
