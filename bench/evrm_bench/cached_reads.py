"""A guest's job: reading a data set on its disk over and over, from its page cache if it can."""

from pathlib import Path
from typing import Annotated
from xml.sax.saxutils import quoteattr

from pydantic import Field

from evrm.config.base import Seconds, Section
from evrm.config.schema import SomeBytes, SomeRate
from evrm.core.resources import MIB

# reread DISK CENTISECONDS: whole passes for at least that long. Prints their number and time.
SCRIPT = r"""#!/bin/sh -e
now() { read -r up _ </proc/uptime; now=$((${up%.*} * 100 + 1${up#*.} - 100)); }
now; began=$now; passes=0
while [ $passes = 0 ] || [ $((now - began)) -lt $2 ]; do
    dd if=$1 of=/dev/null bs=256k 2>/dev/null
    passes=$((passes + 1)); now
done
echo $passes $((now - began))
"""
_DEVICE = "/dev/vdb"
# The kernel drops a device's cache when its last user closes it.
HOLD_OPEN = f"[ -e {_DEVICE} ] && exec 4<{_DEVICE}"
# Twice, so that the guest has it as cache that is in use.
WARM_UP = f"reread {_DEVICE} 0 && reread {_DEVICE} 0"
_DISK = """
    <disk type='file'>
      <driver name='qemu' type='raw'/><source file={path}/><target dev='vdb' bus='virtio'/>
      <iotune><read_bytes_sec>{rate}</read_bytes_sec></iotune><readonly/>
    </disk>
"""


class Reads(Section):
    """Its time is that of one pass, so a run is as long whether the cache holds or not."""

    size: Annotated[SomeBytes, Field(ge=MIB)]
    disk_speed: Annotated[SomeRate, Field(ge=MIB)]
    duration: Annotated[Seconds, Field(ge=1, le=86_400)]

    def make_disk(self, path: Path) -> str:
        """Returns its XML. The host's own cache would make a miss free, hence the throttle."""
        with path.open("wb") as file:
            file.truncate(int(self.size // MIB * MIB))
        return _DISK.format(path=quoteattr(str(path)), rate=int(self.disk_speed))

    def command(self, scale: float) -> str:
        return f"reread {_DEVICE} {round(100 * self.duration * scale)}"


def seconds_a_pass(output: str) -> float:
    passes, elapsed_cs = map(int, output.split())
    return elapsed_cs / 100 / passes
