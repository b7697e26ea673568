"""CPU quotas and weights as the kernel takes them, for containers and guests alike."""

_LEAST_QUOTA_US = 1000
_WEIGHTS = {False: (1024, 2, 262_144), True: (100, 1, 10_000)}  # v1, v2: default, least, most
# Weights and reservations are soft, so only a change by this factor is worth a write.
COARSE = 1.3


def quota_us(cores: float, period_us: int) -> int:
    return max(round(cores * period_us), _LEAST_QUOTA_US)


def weight(multiple: float, owners: int, now: int, v2: bool) -> int:
    """A multiple of the owner's weight, or the weight in force if that is close enough."""
    if multiple == 1:
        return owners
    _, least, most = _WEIGHTS[v2]
    wanted = min(max(round(owners * multiple), least), most)
    return now if now != owners and now / COARSE < wanted < now * COARSE else wanted


def relative_weight(weight: int, v2: bool) -> float:
    """A cgroup's weight as a multiple of the kernel's default."""
    return weight / _WEIGHTS[v2][0]
