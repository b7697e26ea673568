"""The control socket in the state folder: one line of JSON in, one out."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from evrm.core.errors import EvrmError

log = logging.getLogger(__name__)

SOCKET = "control.sock"
_TIMEOUT_S = 10.0
_CLIENT_TIMEOUT_S = 2.0
_MOST_REQUEST_BYTES = 65536
_MOST_UNHEARD = 16  # clients that have yet to finish their request; the oldest makes room

Message = dict[str, Any]


class NotRunningError(EvrmError):
    """No daemon listens in the state folder."""


def default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/evrm")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "evrm"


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


class Server:
    """Answers each client on a thread of its own. The caller holds the state folder's lock."""

    def __init__(self, state_dir: Path, answer: Callable[[Message], Message]) -> None:
        self._path, self._answer = state_dir / SOCKET, answer
        self._unheard: list[socket.socket] = []
        self._lock = threading.Lock()
        self._listen()

    def keep(self) -> None:
        """Listen anew if the socket's file has been deleted or replaced."""
        if not self._reachable():
            lost = self._socket
            self._listen()
            _stop(lost)

    def close(self) -> None:
        if self._reachable():
            with suppress(OSError):
                self._path.unlink()
        _stop(self._socket)

    def _reachable(self) -> bool:
        try:
            return os.path.samestat(self._file, self._path.stat())
        except OSError:
            return False

    def _listen(self) -> None:
        try:
            with ExitStack() as on_failure:
                server = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                self._path.unlink(missing_ok=True)
                with _address(self._path.parent) as address:
                    server.bind(address)
                self._path.chmod(0o600)
                server.listen(socket.SOMAXCONN)
                self._socket, self._file = server, self._path.stat()
                on_failure.pop_all()
        except OSError as error:
            raise EvrmError(
                f"cannot create {self._path}: {error.strerror}; check --state-dir"
            ) from None
        threading.Thread(target=self._accept, args=(server,), name="control", daemon=True).start()

    def _accept(self, server: socket.socket) -> None:
        while server.fileno() >= 0:
            try:
                client, _ = server.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads for now
                time.sleep(0.02)

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            client.settimeout(_CLIENT_TIMEOUT_S)
            try:
                reply = json.dumps(self._answer(_parse(self._hear(client))))
            except EvrmError as error:
                reply = json.dumps({"error": str(error)})
            except Exception as error:
                log.exception("a request failed")
                reply = json.dumps({"error": f"the request failed ({error!r}); see the log"})
            client.sendall(reply.encode() + b"\n")

    def _hear(self, client: socket.socket) -> bytes:
        with self._lock:
            self._unheard.append(client)
            if len(self._unheard) > _MOST_UNHEARD:
                # What it has sent so far is still read, and answered.
                self._unheard.pop(0).shutdown(socket.SHUT_RD)
        try:
            with client.makefile("rb") as file:
                return file.readline(_MOST_REQUEST_BYTES)
        except OSError:
            return b""
        finally:
            with self._lock, suppress(ValueError):
                self._unheard.remove(client)


def _parse(line: bytes) -> Message:
    with suppress(ValueError, RecursionError):
        if isinstance(request := json.loads(line), dict):
            return request
    raise EvrmError('send one line of JSON at once, such as {"command": "status"}')


def _stop(server: socket.socket) -> None:
    server.shutdown(socket.SHUT_RDWR)  # closing alone would not wake the thread that accepts
    server.close()
