import re
from collections.abc import Sequence
from fnmatch import fnmatchcase, translate

_WILDCARD = re.compile(r"[*?\[]")


class Globs:
    """Case-sensitive fnmatch patterns, any of which may match."""

    __slots__ = ("_names", "_wild", "is_literal", "line", "patterns")

    def __init__(self, patterns: Sequence[str] = (), line: int | None = None) -> None:
        self.patterns = tuple(patterns)
        self.line = line
        wild = [pattern for pattern in patterns if _WILDCARD.search(pattern)]
        self.is_literal = not wild
        self._names = frozenset(patterns).difference(wild)
        self._wild = re.compile("|".join(map(translate, wild))) if wild else None

    def __contains__(self, name: str | None) -> bool:
        return name in self._names or bool(self._wild and name is not None and self._wild.match(name))

    def __str__(self) -> str:
        return " or ".join(self.patterns)

    def covers(self, other: Globs) -> bool:
        """True only if this matches all that `other` does. It can miss that with `?` and `[...]`."""
        return all(map(self._covers, other.patterns))

    def _covers(self, pattern: str) -> bool:
        if not _WILDCARD.search(pattern):
            return pattern in self
        # Read as text, its wildcards can be matched only by a star of ours, which would match whatever they stand for.
        return pattern in self.patterns or any(
            fnmatchcase(re.sub(r"\[.*\]", "*", pattern), own) for own in self.patterns if not set(own) & set("?[")
        )
