"""A node's allowance of writes to the API server."""

import threading
import time
from collections.abc import Callable


class Budget:
    """A token bucket that keeps its last tokens for urgent writes.

    A write of urgency 0 needs a full bucket, and one of urgency 1 only the last token. So tidying
    up never uses what a starved pod will need, and no queue of stale writes builds up.
    """

    def __init__(
        self, per_minute: float, burst: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_s = per_minute / 60
        self._burst = burst
        self._clock = clock
        self._tokens = float(burst)
        self._counted_at_s = clock()
        self._lock = threading.Lock()

    def allows(self, urgency: float) -> bool:
        """An urgency of infinity always passes."""
        return urgency > 1 or self._level() >= 1 + (1 - urgency) * (self._burst - 1)

    def take(self, urgency: float) -> bool:
        with self._lock:
            allowed = self.allows(urgency)
            if allowed:
                self._tokens = max(self._level() - 1, -self._burst)
                self._counted_at_s = self._clock()
            return allowed

    def _level(self) -> float:
        return min(self._tokens + (self._clock() - self._counted_at_s) * self._per_s, self._burst)
