"""Interrupts a listener that blocks the event loop past its timeout, which asyncio itself cannot do.

A thread counts ticks for each call in progress, and signals the main thread once one is overdue. The handler raises
only if the code that it interrupts belongs to that call. Ticks are counted, not timed, so a process that was
suspended as a whole blames no message. A loop in another thread receives no signals, and is not covered.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

TICK_S = 0.5
# The event loop's own timeout comes first, unless the loop is blocked.
GRACE_S = 2


class LoopBlockedError(BaseException):
    """Raised inside the listener. It is no `Exception`, so that the listener's handlers let it pass."""


@dataclass(slots=True, eq=False)
class _Watch:
    remaining_s: float


_watches: set[_Watch] = set()
_current_watch: ContextVar[_Watch | None] = ContextVar("counterfoil.watch", default=None)
_thread: threading.Thread | None = None
_interruption_count = 0


def get_interruption_count() -> int:
    """Return how many times `LoopBlockedError` has been raised in this process."""
    return _interruption_count


@contextmanager
def interrupt_if_blocked(timeout_s: float) -> Iterator[None]:
    """Raise `LoopBlockedError` in the enclosed code, and in its tasks, while it runs past `timeout_s`."""
    if _thread is None:
        _start_thread()
    watch = _Watch(timeout_s + GRACE_S)
    token = _current_watch.set(watch)
    _watches.add(watch)
    try:
        yield
    finally:
        _watches.discard(watch)
        _current_watch.reset(token)


def _start_thread() -> None:
    global _thread
    # SIGURG is ignored by default and rarely used. An application that handles it keeps its handler.
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        signal.signal(signal.SIGURG, _raise_if_overdue)
        _thread = threading.Thread(target=_count_ticks, args=(threading.get_ident(),), name="watchdog", daemon=True)
        _thread.start()


def _count_ticks(main_thread_id: int) -> None:
    while True:
        time.sleep(TICK_S)
        for watch in _watches.copy():
            watch.remaining_s -= TICK_S
            if watch.remaining_s < 0:
                signal.pthread_kill(main_thread_id, signal.SIGURG)


def _raise_if_overdue(*_: object) -> None:
    global _interruption_count
    if (watch := _current_watch.get()) is not None and watch in _watches and watch.remaining_s < 0:
        _interruption_count += 1
        raise LoopBlockedError
