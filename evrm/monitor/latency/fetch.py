"""Asking an address from the config: within a deadline and a size, with no redirect or proxy."""

import base64
import contextlib
import functools
import http.client
import socket
import ssl
import threading
from collections.abc import Iterator
from urllib.parse import SplitResult, unquote

from evrm.core.errors import EvrmError
from evrm.core.resources import MIB

MOST_BYTES = 8 * MIB
_tls = functools.cache(ssl.create_default_context)


def address(url: SplitResult) -> str:
    """For messages, without any password."""
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def get(url: SplitResult, deadline_s: float, good: range = range(200, 300)) -> bytes:
    connection = (
        http.client.HTTPSConnection(
            url.hostname or "", url.port, timeout=deadline_s, context=_tls()
        )
        if url.scheme == "https"
        else http.client.HTTPConnection(url.hostname or "", url.port, timeout=deadline_s)
    )
    headers = {"User-Agent": "evrm"}
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    with _failures(url, deadline_s), contextlib.closing(connection):
        connection.connect()
        with _cut_off(connection.sock, deadline_s):
            connection.request(
                "GET", (url.path or "/") + f"?{url.query}" * bool(url.query), None, headers
            )
            with connection.getresponse() as reply:
                body, cut_short = reply.read(MOST_BYTES + 1), bool(reply.length)
    if reply.status in range(300, 400):
        raise EvrmError(f"{address(url)} redirects, which is not followed; give the final address")
    if reply.status not in good:
        raise EvrmError(f"{address(url)} answers with status {reply.status}")
    if len(body) > MOST_BYTES:
        raise EvrmError(f"{address(url)} answers with more than {MOST_BYTES // MIB} MiB")
    if cut_short:
        raise EvrmError(f"{address(url)} breaks its answer off")
    return body


def connect(url: SplitResult, deadline_s: float) -> None:
    with _failures(url, deadline_s):
        socket.create_connection((url.hostname, url.port or 0), deadline_s).close()


@contextlib.contextmanager
def _cut_off(peer: socket.socket, deadline_s: float) -> Iterator[None]:
    """A socket's own time-out starts again with every byte that trickles in."""
    late = threading.Event()

    def cut() -> None:
        late.set()
        with contextlib.suppress(OSError):
            socket.socket.shutdown(peer, socket.SHUT_RDWR)  # under any TLS

    timer = threading.Timer(deadline_s, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if late.is_set():
            raise TimeoutError


@contextlib.contextmanager
def _failures(url: SplitResult, deadline_s: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise EvrmError(f"{address(url)} does not answer within {deadline_s:g} s") from None
    except OSError as error:
        raise EvrmError(f"cannot reach {address(url)}: {error.strerror or 'it hung up'}") from None
    except (http.client.HTTPException, ValueError):
        raise EvrmError(f"{address(url)} does not answer in HTTP") from None
