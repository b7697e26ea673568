"""The few exceptions that cross layers."""


class EvrmError(Exception):
    """An expected failure. Its text is one line: the cause, then the next step."""


class EngineError(EvrmError):
    """An engine or the kernel refused a call, or did not answer in time."""


class GoneError(EvrmError):
    """The instance or device no longer exists."""


class DeferredError(EngineError):
    """A write was put off, to spare the engine. It is planned again later and is no fault."""


class RefusedError(EngineError):
    """The engine said no, and the instance is certainly as it was."""
