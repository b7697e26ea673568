"""The control socket in the state folder: one line of JSON in, one out."""

import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evrm.errors import EvrmError

SOCKET = "control.sock"
_TIMEOUT_S = 10.0
_MOST_REQUEST_BYTES = 65536

Message = dict[str, Any]


class NotRunningError(EvrmError):
    """No daemon listens in the state folder."""


@contextmanager
def _address(state_dir: Path) -> Iterator[str]:
    # A socket's path may have only 107 bytes; going through a descriptor lifts that.
    fd = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)


def ask(state_dir: Path, command: str, **arguments: object) -> Message:
    try:
        with socket.socket(socket.AF_UNIX) as client, _address(state_dir) as address:
            client.settimeout(_TIMEOUT_S)
            client.connect(address)
            client.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            with client.makefile("rb") as file:
                reply: Message = json.loads(file.readline())
    except PermissionError:
        raise EvrmError(f"no permission to reach the daemon in {state_dir}; run as root") from None
    except TimeoutError:
        raise EvrmError(f"the daemon in {state_dir} does not answer; see its log") from None
    except (OSError, ValueError):
        raise NotRunningError(
            f"no daemon is running on {state_dir}; start `evrm run`, or pass its --state-dir"
        ) from None
    if "error" in reply:
        raise EvrmError(reply["error"])
    return reply


@contextmanager
def serving(state_dir: Path, answer: Callable[[Message], Message]) -> Iterator[None]:
    """Answer requests on a thread. The caller holds the state folder's lock."""
    path = state_dir / SOCKET
    with socket.socket(socket.AF_UNIX) as server:
        try:
            path.unlink(missing_ok=True)
            with _address(state_dir) as address:
                server.bind(address)
            path.chmod(0o600)
        except OSError as error:
            raise EvrmError(f"cannot create {path}: {error.strerror}; check --state-dir") from None
        server.listen()
        threading.Thread(target=_serve, args=(server, answer), name="control", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)
            path.unlink(missing_ok=True)


def _serve(server: socket.socket, answer: Callable[[Message], Message]) -> None:
    while True:
        try:
            client, _ = server.accept()
        except OSError:
            return
        with client, suppress(OSError), client.makefile("rb") as file:
            client.settimeout(_TIMEOUT_S / 5)
            try:
                reply = answer(json.loads(file.readline(_MOST_REQUEST_BYTES)))
            except EvrmError as error:
                reply = {"error": str(error)}
            except (ValueError, KeyError, TypeError):
                reply = {"error": "the daemon does not know this request; is it the same version?"}
            client.sendall(json.dumps(reply).encode() + b"\n")
