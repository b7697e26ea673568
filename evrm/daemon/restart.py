"""A restart in place. It ends with a daemon that runs, or with the owners' limits back."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from evrm.backends import detect
from evrm.config.schema import Config
from evrm.core.errors import EvrmError
from evrm.daemon import signals, stderr, systemd
from evrm.daemon.journal import FILES
from evrm.daemon.lifecycle import Daemon, Ending
from evrm.daemon.locks import BusyError
from evrm.daemon.restore import restore_folder

log = logging.getLogger(__name__)

_SUCCESSOR = "EVRM_RESTARTED"
_RETRY_S = 2.0
_RESTORED = "The restart has failed, and the owners' limits are restored"
_IN_FORCE = "EVRM's limits are still in force: see `evrm restore`"


def run(
    new_daemon: Callable[[], Daemon],
    find_folder: Callable[[], tuple[Path, Config]],
    duration_s: float,
) -> Ending:
    """Run a daemon, and its successors, until one ends for good."""
    if os.environ.get(_SUCCESSOR):
        ending = _take_over(new_daemon, find_folder, duration_s)
    else:
        ending = new_daemon().run(duration_s)
    if ending is not Ending.RESTART:
        return ending
    stderr.drain()
    try:
        # The same process id, so a service manager sees no stop and runs no restore.
        os.execve(sys.executable, sys.orig_argv, os.environ | {_SUCCESSOR: "1"})
    except OSError as error:
        outcome = _RESTORED if _restore(*find_folder()) else _IN_FORCE
        raise EvrmError(f"cannot run {sys.executable}: {error.strerror}. {outcome}") from None


def _take_over(
    new_daemon: Callable[[], Daemon],
    find_folder: Callable[[], tuple[Path, Config]],
    duration_s: float,
) -> Ending:
    """If it cannot start, restore and try once more. If it cannot restore either, keep trying."""
    restored, said = False, ""
    while True:
        daemon = None
        try:
            daemon = new_daemon()
            return daemon.run(duration_s)
        except BusyError:
            raise  # whoever has the folder has the journal too
        except Exception as error:
            if daemon and daemon.started:
                raise
            why = str(error) if isinstance(error, EvrmError) else repr(error)
        if restored:
            raise EvrmError(f"{why}. {_RESTORED}")
        if why != said:
            log.error(f"cannot take over, so trying to restore: {why}")
            said = why
        if restored := _restore(*find_folder()):
            continue
        if signals.stop_asked():
            raise EvrmError(f"{why}. {_IN_FORCE}")
        systemd.ask_for_time()
        time.sleep(_RETRY_S)


def _restore(state_dir: Path, config: Config) -> bool:
    with contextlib.suppress(EvrmError):  # Kubernetes keeps its own journal, so it must be named
        config = config.model_copy(update={"backends": tuple(spec.name for spec in detect(config))})
    outcomes, damaged = restore_folder(state_dir, config)
    if len(damaged) == len(FILES):
        raise EvrmError(f"both journal files in {state_dir} were damaged; check the limits by hand")
    return not any(outcome.left_different for outcome in outcomes)
