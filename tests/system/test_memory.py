import os

import psutil
import pytest

from tgi_py.system.memory import available_memory, memory_limit, usable_cores

MIB = 1 << 20


def lay_out(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_a_limit_on_an_ancestor_binds_and_page_cache_is_free(tmp_path):
    files = {
        "pod/app/memory.max": "max",
        "pod/memory.max": 100 * MIB,
        "pod/memory.current": 70 * MIB,
        "pod/memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
        "pod/app/cpu.max": "50000 100000",
    }
    lay_out(tmp_path, "0::/pod/app", files)
    assert memory_limit(tmp_path) == 100 * MIB
    assert available_memory(tmp_path) == 60 * MIB
    assert usable_cores(tmp_path) == 1


def test_cgroup_v1_mounted_at_the_containers_own_group(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 64 * MIB,
        "memory/memory.usage_in_bytes": 4 * MIB,
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    lay_out(tmp_path, "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", files)
    assert available_memory(tmp_path) == 60 * MIB
    assert usable_cores(tmp_path) == 1


def test_without_a_limit_the_machine_decides(tmp_path):
    unlimited = tmp_path / "unlimited"
    lay_out(unlimited, "0::/", {"memory.max": "max", "cpu.max": "max 100000"})
    assert memory_limit(unlimited) == memory_limit(tmp_path) > 100 * MIB
    assert usable_cores(unlimited) == usable_cores(tmp_path) >= 1


@pytest.mark.parametrize(
    ("cpus", "quota", "expected"),
    [
        (range(16), "210000", 2),
        (range(16), "300000", 3),
        (range(16), "max", 8),
        ((0, 8, 1, 9), "max", 2),  # as Kubernetes' static policy gives 4 CPUs
        ((0, 1, 2, 3), "max", 4),
    ],
)
def test_threads_fit_the_quota_and_share_no_core(tmp_path, monkeypatch, cpus, quota, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
    lay_out(tmp_path, "0::/", {"cpu.max": f"{quota} 100000"})
    for cpu in range(16):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    assert usable_cores(tmp_path) == expected
