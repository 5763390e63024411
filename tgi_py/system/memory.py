"""The memory and cores that this process can use, within any cgroup (container) limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in v1 or v2. All limits apply."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        group = Path(path.lstrip("/"))
        # In a container the mount is often the cgroup itself, while `path` is its name on the
        # host. Walking up to the mount covers that case too.
        yield from (mount / folder for folder in (group, *group.parents))


def _read_numbers(file: Path) -> list[int]:
    """The integers in a cgroup file: none if it is absent, or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """(limit, bytes that cannot be reclaimed) of each limited group."""
    for group in _cgroups("memory", root):
        limit = _read_numbers(group / "memory.max") or _read_numbers(
            group / "memory.limit_in_bytes"
        )
        used = _read_numbers(group / "memory.current") or _read_numbers(
            group / "memory.usage_in_bytes"
        )
        if not limit:
            continue
        page_cache = 0
        with suppress(OSError, ValueError):
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            for key in ("active_file", "inactive_file"):
                page_cache += int(stat.get(f"total_{key}", stat.get(key, 0)))
        yield limit[0], max(0, sum(used) - page_cache)


def memory_limit(root: Path = ROOT) -> int:
    """The machine's memory, or the tightest cgroup limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(root))])


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be allocated without swapping or an OOM kill."""
    headrooms = (max(0, limit - used) for limit, used in _memory_limits(root))
    return min([psutil.virtual_memory().available, *headrooms])


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores within the affinity mask, and whole ones within the cgroup's quota.

    The kernels' threads spin, so one too many spends the quota early, and stops them all for the
    rest of each period.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}))
    for group in _cgroups("cpu", root):
        quota = _read_numbers(group / "cpu.max") or [
            *_read_numbers(group / "cpu.cfs_quota_us"),
            *_read_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def _core_of(cpu: int, root: Path) -> str:
    """A name that the hyperthreads of one core share."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
