"""The daemon's own loop over every instance, as a dry run that needs no state folder."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from evrm.config.schema import Config
from evrm.core.contracts import Backend, Entry, Store
from evrm.daemon import descriptors
from evrm.daemon.controller import Controller
from evrm.daemon.policy import load_policy
from evrm.daemon.writer import Writer

_FIRST_RATES_S = 0.3
_SETTINGS_S = 6.0


class _NoJournal(Store):
    """A dry run only ever reads the journal."""

    def get(self, backend: str, id: str) -> None:
        return None

    def entries(self) -> list[Entry]:
        return []

    def put(self, entry: Entry) -> None:
        raise AssertionError("a preview changes nothing")

    delete = put


@contextlib.contextmanager
def preview(config: Config, backends: Sequence[Backend]) -> Iterator[Controller]:
    """A controller that is ready to tick. The backends are closed with it."""
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.callback(backend.close)
        # Faults are in the snapshots; log lines would only run across the screen.
        logging.getLogger().handlers = [logging.NullHandler()]
        descriptors.raise_limit()
        config = config.model_copy(update={"dry_run": True, "manage": ("*", *config.manage)})
        (policy, policy_fault), writer = load_policy(config), Writer()
        stack.callback(writer.close, 1)
        controller = Controller(config, policy, backends, _NoJournal(), writer)
        controller.policy_fault = policy_fault
        stack.callback(controller.devices.close)
        controller.devices.configure(config)
        (members, _), deadline_s = controller.read(), time.monotonic() + _SETTINGS_S
        while time.monotonic() < deadline_s:
            time.sleep(_FIRST_RATES_S)
            if not any(writer.busy(member.key) for member in members):
                break
        yield controller
