"""Decides where each transaction ends, and remembers the calls that aborted one."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from time import monotonic

from counterfoil.consumers.errors import Refused
from counterfoil.consumers.listener import Listener
from counterfoil.consumers.pipeline.savepoints import MAX_SAVEPOINTS
from counterfoil.consumers.pipeline.types import Decoded, DecodedMessage, Failure, New, TransactionAbortedError
from counterfoil.runtime.backoff import backoff_s

# A transient error that hits the same message this often in a row, with no other suspect, is that message's own.
MAX_TRANSIENT_ABORTS = 8
# A timeout or a lost connection can take the listener's whole timeout each time.
MAX_SLOW_ABORTS = 3
_SLOW_CAUSES = ("timeout", "connection_lost")
# A message that another process has handled meanwhile never comes back to clear its entry.
_HISTORY_TTL_S = 2 * 3600


@dataclass(slots=True)
class _Suspect:
    recorded_at: float
    abort_count: int = 0
    result: Failure | Refused | None = None


class TransactionSizer:
    """One for each `Processor`, so that its history outlasts a rebalance, which a stalled listener causes."""

    def __init__(self) -> None:
        # By id and attempt. A transaction ends after each of these messages.
        self._suspects: dict[tuple[str, int], _Suspect] = {}

    def cut_window(self, messages: list[Decoded], single_call_listeners: Set[Listener]) -> list[Decoded]:
        """Return as many of `messages` as one transaction could take, so that none is looked up many times."""
        call_count = 0
        suspects = {id: suspect for (id, _), suspect in self._suspects.items()}
        for index, message in enumerate(messages):
            if not isinstance(message, DecodedMessage) or message.route is None:
                continue
            if not message.route.listener.takes_list or message.route.listener in single_call_listeners:
                call_count += 1
            if suspects and (suspect := suspects.get(message.id)):
                # The messages before one that has aborted a transaction commit first, and so are not repeated again.
                return messages[: index if index and suspect.abort_count else index + 1]
            if call_count == MAX_SAVEPOINTS:
                return messages[: index + 1]
        return messages

    def get_known_results(self, new: Sequence[New]) -> dict[str, Failure | Refused]:
        """Return the results that need no further call, by id."""
        suspects = ((item.message.id, self._suspects.get((item.message.id, item.message.attempt))) for item in new)
        return {id: suspect.result for id, suspect in suspects if suspect and suspect.result} if self._suspects else {}

    def record_abort(self, error: TransactionAbortedError) -> float:
        """End the next transaction half-way through the suspects. Return the seconds to wait before it."""
        now = monotonic()
        self._suspects = {key: old for key, old in self._suspects.items() if now - old.recorded_at < _HISTORY_TTL_S}
        message = error.suspects[(len(error.suspects) - 1) // 2]
        suspect = self._suspects.setdefault((message.id, message.attempt), _Suspect(now))
        if len(error.suspects) > 1:
            return 0
        suspect.recorded_at = now
        suspect.abort_count += 1
        is_slow = isinstance(error.result, Failure) and error.result.cause in _SLOW_CAUSES
        if error.is_transient and suspect.abort_count < (MAX_SLOW_ABORTS if is_slow else MAX_TRANSIENT_ABORTS):
            return backoff_s(suspect.abort_count, 0.01, 0.5)
        suspect.result = error.result
        return 0

    def record_commit(self, messages: Sequence[Decoded]) -> None:
        if self._suspects:
            ids = {message.id for message in messages if isinstance(message, DecodedMessage)}
            self._suspects = {key: suspect for key, suspect in self._suspects.items() if key[0] not in ids}

    def reset_failure_history(self) -> None:
        """Forget everything, because what looked like a message's fault may have been the start of an outage."""
        self._suspects = {}
