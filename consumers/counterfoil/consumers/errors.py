"""The exceptions that a listener raises, or is told of."""

from counterfoil.contracts import CounterfoilError


class Refused(Exception):
    """A permanent refusal. Raise it from a listener, or return it in a list listener's outcomes."""

    def __init__(self, reason: str, *, code: str = "refused") -> None:
        super().__init__(reason)
        self.reason = str(reason)
        self.code = str(code)


class ListenerError(CounterfoilError):
    """A listener is declared wrongly, or did something that its transaction cannot allow."""
