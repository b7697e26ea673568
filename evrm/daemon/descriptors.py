"""The limit on open files, which libraries tend to report as something else."""

import contextlib
import errno
import os
import resource

_SPARE = 6  # a call that has just failed has closed what it did get


def raise_limit() -> None:
    """Each container keeps about ten files open."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def shortage() -> str | None:
    """What to tell the operator, if hardly any file can be opened just now."""
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(_SPARE):
                opened.callback(os.close, os.open("/", os.O_PATH))
    except OSError as error:
        if error.errno == errno.EMFILE:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return f"the limit of {limit} open files is reached; raise LimitNOFILE or `ulimit -Hn`"
        return f"{error.strerror}; see the sysctl fs.file-max"
    return None
