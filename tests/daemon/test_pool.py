"""The default pool, on a host whose figures the test sets."""

from types import SimpleNamespace

import pytest

from evrm.config.schema import PoolConfig
from evrm.core.contracts import Sample
from evrm.core.observation import Figures
from evrm.core.resources import GIB
from evrm.core.state import Layout
from evrm.daemon import pool


@pytest.mark.parametrize(("unmanaged_cores", "cores"), [(0.2, 9.9), (3, 6.9), (8, 5)])
def test_the_host_less_a_reserve_and_lasting_unmanaged_use(monkeypatch, unmanaged_cores, cores):
    now_s = 0
    host = SimpleNamespace(
        cpu_count=lambda: 10,
        busy_cpu_s=lambda: now_s * (2 + unmanaged_cores),
        memory_bytes=lambda: (16 * GIB, 10 * GIB),
    )
    monkeypatch.setattr(pool, "host", host)
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: now_s))
    meter = SimpleNamespace(
        figures=Figures([2, 4 * GIB], [], sample=Sample(0, memory_bytes=4 * GIB))
    )
    default, members, sizes = pool.Pool([], Layout()), [SimpleNamespace(meter=meter)], []
    while (now_s := now_s + 1) < 120:
        sizes.append(default.sizes(PoolConfig(), members, {}))
    assert sizes[0][0] == 9.9, "a moment's use is not followed"
    assert sizes[-1] == pytest.approx([cores, 13.5 * GIB, 0, 0])
    given = PoolConfig(cpu=12, net="8Mbit")
    assert default.sizes(given, members, {}) == [12, 13.5 * GIB, 1e6, 1e6]


@pytest.mark.parametrize(
    "sample",
    [
        Sample(0, memory_bytes=250 * GIB, need_bytes=50 * GIB),  # with 200 GiB of active cache
        Sample(0, memory_bytes=GIB, resident_bytes=64 * GIB, backed_bytes=50 * GIB),  # a guest
    ],
)
def test_an_instances_cache_is_counted_once(monkeypatch, sample):
    monkeypatch.setattr(pool.host, "memory_bytes", lambda: (500 * GIB, 300 * GIB))
    member = SimpleNamespace(meter=SimpleNamespace(figures=Figures([0, 0], [], sample=sample)))
    sizes = pool.Pool([], Layout()).sizes(PoolConfig(memory_reserve=0), [member], {})
    assert sizes[1] == (500 - 150) * GIB
