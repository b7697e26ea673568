"""Signals stay blocked, and the loop asks the kernel for those that wait.

A waiting signal also outlasts `exec`, so one that comes in the middle of a restart reaches the
successor, where a handler would have been reset to ending the process.
"""

import signal

_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_COMMANDS: dict[int, str] = {signal.SIGHUP: "reload", signal.SIGUSR2: "restart"}


def block() -> None:
    """On the main thread. Threads that start later inherit this."""
    numbers = {*_STOPS, *_COMMANDS}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:  # an earlier thread may still take one: make it wait like the others
        signal.signal(number, lambda taken, _frame: signal.raise_signal(taken))


def stop_asked() -> bool:
    """The signal is never taken, so this stays true."""
    return not _STOPS.isdisjoint(signal.sigpending())


def take_commands() -> list[str]:
    return [command for number, command in _COMMANDS.items() if signal.sigtimedwait([number], 0)]
