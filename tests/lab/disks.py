"""The kernel's figures for one disk. These readers share no code with EVRM's."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from tests.lab.base import IN_GUEST, wait_for


@dataclass(frozen=True)
class Disk:
    name: str
    number: str

    @classmethod
    def holding(cls, path):
        device = Path(path).stat().st_dev
        folder = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        if not folder.exists():
            return None
        return cls.named((folder.parent if (folder / "partition").exists() else folder).name)

    @classmethod
    def named(cls, name):
        return cls(name, Path(f"/sys/block/{name}/dev").read_text().strip())

    @property
    def path(self):
        return f"/dev/{self.name}"

    def words(self, file):
        lines = map(str.split, file.read_text().splitlines())
        return [word for line in lines if line[0] == self.number for word in line[1:]]

    def caps(self, group):
        files = [*group.glob("io.max"), *group.glob("blkio.throttle.*_device")]
        return {file.name: words for file in files if (words := self.words(file))}

    def moved_bytes(self, group):
        if (group / "io.stat").exists():
            counts = dict(word.split("=") for word in self.words(group / "io.stat"))
            return int(counts.get("rbytes", 0)) + int(counts.get("wbytes", 0))
        return int((self.words(group / "blkio.throttle.io_service_bytes") or [0])[-1])


def until_rates(disk, groups, accept, moved_bytes=None):
    """Wait for each one's MiB a second, over a common two seconds, to be accepted."""
    moved_bytes, seen = moved_bytes or disk.moved_bytes, []

    def accepted():
        began_s, before = time.monotonic(), list(map(moved_bytes, groups))
        time.sleep(2)
        moved = [moved_bytes(each) - earlier for each, earlier in zip(groups, before, strict=True)]
        seen.append([round(each / 2**20 / (time.monotonic() - began_s), 1) for each in moved])
        return accept(*seen[-1])

    wait_for(accepted, 120 if IN_GUEST else 40, lambda: f"the expected MiB/s; saw {seen}")
