"""Limits how many tasks a dispatcher starts in a period."""

import math
import time
from collections import deque


class RateLimiter:
    """A sliding window of one second, or of `1 / max_per_second` seconds for a rate below 1."""

    def __init__(self, max_per_second: float) -> None:
        self._capacity = max(1, math.floor(max_per_second))
        self._window_s = max(1, 1 / max_per_second)
        self._start_times: deque[float] = deque()

    def count_available(self) -> int:
        """Return how many tasks may start now."""
        window_start = time.monotonic() - self._window_s
        while self._start_times and self._start_times[0] <= window_start:
            self._start_times.popleft()
        return self._capacity - len(self._start_times)

    def record_start(self) -> None:
        self._start_times.append(time.monotonic())
