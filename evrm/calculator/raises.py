"""How large a balloon may be, given that its last reading is older than our last decisions."""

from evrm.core.resources import MIB

_READING_AGE_S = 4.0  # a guest whose size is older than this is put on hold


class Raises:
    """Keeps a raise charged to the pool until a reading can have shown it.

    A balloon that is read on its way up, and then given a lower target, goes on rising until that
    target arrives. For a moment it is larger than both its reading and its ceiling.
    """

    def __init__(self) -> None:
        self.unseen_bytes = 0.0  # the highest raise that no reading has shown yet
        self._cut_s: float | None = None  # since when a lower target has been in force

    def note(self, before_bytes: float, after_bytes: float) -> None:
        if after_bytes > before_bytes:
            self.unseen_bytes, self._cut_s = max(self.unseen_bytes, after_bytes), None

    def held_bytes(self, size_bytes: float, target_bytes: float, now_s: float) -> float:
        """The most that the guest can hold, from its size as read and the target in force."""
        if self._cut_s is None and target_bytes < self.unseen_bytes:
            self._cut_s = now_s
        expired = self._cut_s is not None and now_s - self._cut_s >= _READING_AGE_S
        if expired or abs(size_bytes - self.unseen_bytes) < MIB:
            self.unseen_bytes, self._cut_s = 0.0, None
        return max(size_bytes, target_bytes, self.unseen_bytes)
