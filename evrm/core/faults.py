"""Lasting faults: logged when they start and when they clear, and retried ever more slowly."""

import logging
from collections.abc import Mapping

log = logging.getLogger(__name__)

_FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 60.0


class Faults:
    def __init__(self) -> None:
        self.current: Mapping[str, str] = {}

    def update(self, faults: Mapping[str, str]) -> None:
        """`faults` is everything that is wrong now, by subject."""
        for subject, text in faults.items():
            if subject not in self.current:
                log.warning(text, extra={"about": subject})
        for subject in self.current:
            if subject not in faults:
                log.info("cleared", extra={"about": subject})
        self.current = faults


class Backoff:
    def __init__(self) -> None:
        self.fault: str | None = None
        self.failures = 0  # in a row
        self._retry_at_s = 0.0

    def ready(self, now_s: float) -> bool:
        return self.fault is None or now_s >= self._retry_at_s

    def failed(self, fault: str, now_s: float) -> None:
        wait_s = min(_FIRST_WAIT_S * 2 ** min(self.failures, 10), _LONGEST_WAIT_S)
        self.fault, self.failures, self._retry_at_s = fault, self.failures + 1, now_s + wait_s

    def succeeded(self) -> None:
        self.fault, self.failures = None, 0
