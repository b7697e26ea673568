"""The kernel's CPU weight for an engine's shares, which runtimes convert in two ways on v2."""

import bisect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

Conversion = Callable[[int], int]
_SHARES = range(2, 262_145)


def unchanged(shares: int) -> int:
    return min(max(shares, _SHARES[0]), _SHARES[-1])


def linear(shares: int) -> int:
    """The default of 1024 shares comes to 39, not to the default weight of 100."""
    return 1 + (unchanged(shares) - 2) * 9999 // 262_142


def curved(shares: int) -> int:
    """Keeps the least, the default and the most, and no ratio."""
    power = math.log2(unchanged(shares))
    return math.ceil(round(10 ** ((power**2 + 125 * power) / 612 - 7 / 34), 9))


def for_weight(weight: int, convert: Conversion) -> int:
    """The fewest shares that come to this weight."""
    return _SHARES[bisect.bisect_left(_SHARES, weight, key=convert)]


def default(convert: Conversion) -> int:
    """The shares that come to the weight of a container with none set."""
    return for_weight(100, linear) if convert is linear else 1024


def conversion(info: Mapping[str, Any], version: Mapping[str, Any]) -> Conversion:
    """That of the engine's default runtime, from its replies to /info and /version."""
    if info.get("CgroupVersion") != "2":
        return unchanged
    for part in version.get("Components") or ():
        name, number = part.get("Name", ""), re.search(r"\d+(\.\d+)+", part.get("Version", ""))
        # A wrapper such as nvidia is listed under its own name, with the version of its runc.
        if number and (re.search("runc|crun", name) or name == info.get("DefaultRuntime")):
            first_curved = (1, 23) if "crun" in name else (1, 3, 2)
            return linear if tuple(map(int, number[0].split("."))) < first_curved else curved
    return curved
