"""The default thread count and memory budget, on machines described by a folder that stands in for /."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from llmsrv.system import limits

GIB = 1 << 30
V1 = "5:memory:/pod/box\n4:cpu,cpuacct:/pod/box\n3:cpuset:/elsewhere\n"
V2 = "0::/pod/box\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Linux with 8 cores of 2 threads each, where CPU n shares a core with n + 8, and 32 of 64 GiB available."""

    def make(cgroup="", settings=None, *, affinity=range(16), topology=True):
        files = {f"sys/fs/cgroup/{name}": text for name, text in (settings or {}).items()}
        if cgroup:
            files["proc/self/cgroup"] = cgroup
        for n in range(16 if topology else 0):
            files[f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list"] = f"{n % 8},{n % 8 + 8}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(limits, "sys", SimpleNamespace(platform="linux"))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=32 * GIB))
        return tmp_path

    return make


@pytest.mark.parametrize(("affinity", "cores"), [(range(16), 8), (range(4), 4), ([0, 8], 1), ([1, 9, 10], 2)])
def test_threads_that_share_a_core_count_once(machine, affinity, cores):
    assert limits.usable_cores(machine(affinity=affinity)) == cores


def test_without_a_topology_each_allowed_cpu_counts(machine):
    assert limits.usable_cores(machine(affinity=[0, 8, 9], topology=False)) == 3


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        pytest.param({"pod/box/cpu.max": "max 100000"}, 8, id="unlimited"),
        pytest.param({"pod/box/cpu.max": "150000 50000"}, 3, id="whole"),
        pytest.param({"pod/box/cpu.max": "290000 100000"}, 2, id="rounded down"),
        pytest.param({"pod/box/cpu.max": "10000 100000"}, 1, id="less than one"),
        pytest.param({"pod/box/cpu.max": "1200000 100000"}, 8, id="more than there is"),
        pytest.param({"pod/box/cpu.max": "600000 100000", "pod/cpu.max": "200000 100000"}, 2, id="parent"),
        pytest.param({"cpu.max": "400000 100000"}, 4, id="mounted as the root"),
        pytest.param({"pod/other/cpu.max": "100000 100000"}, 8, id="sibling"),
    ],
)
def test_cgroup_v2_quota(machine, settings, cores):
    assert limits.usable_cores(machine(V2, settings)) == cores


@pytest.mark.parametrize("group", ["pod/box", "pod", "."])
@pytest.mark.parametrize(("quota", "cores"), [(-1, 8), (300000, 3)])
def test_cgroup_v1_quota(machine, group, quota, cores):
    settings = {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}
    assert limits.usable_cores(machine(V1, settings)) == cores


def test_affinity_binds_when_it_is_tighter_than_the_quota(machine):
    assert limits.usable_cores(machine(V2, {"pod/box/cpu.max": "400000 100000"}, affinity=[0, 1, 8, 9])) == 2


@pytest.mark.parametrize(("answer", "cores"), [(b"6\n", 6), (b"", 10)])
def test_macos_counts_performance_cores_if_it_has_them(tmp_path, monkeypatch, answer, cores):
    monkeypatch.setattr(limits, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=answer))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 20 if logical else 10)
    assert limits.usable_cores(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")
def test_a_pinned_process_computes_on_one_thread():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from llmsrv.backend import RunnerOptions; from llmsrv_cpu import CpuBackend;"
        "from tests.synthetic import transformer;"
        "print(CpuBackend().compile(transformer(), RunnerOptions(4)).description)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).endswith(" 1 thread\n")


@pytest.mark.parametrize(
    ("cgroup", "settings", "total", "available"),
    [
        ("", {}, 64, 32),
        (V2, {"pod/box/memory.max": "max"}, 64, 32),
        (V2, {"pod/box/memory.max": 8 * GIB, "pod/box/memory.stat": f"anon {GIB}\nfile {6 * GIB}\n"}, 8, 7),
        (V2, {"pod/box/memory.max": 8 * GIB, "pod/memory.max": 9 * GIB, "pod/memory.stat": f"anon {7 * GIB}"}, 8, 2),
        (V2, {"pod/box/memory.max": GIB, "pod/box/memory.stat": f"anon {2 * GIB}"}, 1, 0),
        (V1, {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 4, 3),
        (V1, {"memory/pod/box/memory.limit_in_bytes": (1 << 63) - 4096}, 64, 32),
    ],
)
def test_memory_limits(machine, cgroup, settings, total, available):
    assert limits.host_memory(machine(cgroup, settings)) == (total * GIB, available * GIB)
