"""The few exceptions that cross layers."""


class EvrmError(Exception):
    """An expected failure. Its text is one line: the cause, then the next step."""


class EngineError(EvrmError):
    """An engine or the kernel refused a call, or did not answer in time."""


class GoneError(EvrmError):
    """The instance or device no longer exists."""


class DeferredError(EngineError):
    """A write was put off, or gave way to the owner's. It is planned again and is no fault."""

    def __init__(self, text: str = "", landed: bool = False) -> None:
        super().__init__(text)
        self.landed = landed  # it went through, and some of its values may remain


class RefusedError(EngineError):
    """The engine said no, and the instance is certainly as it was."""
