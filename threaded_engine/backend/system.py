"""The memory and cores that this process may use."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [*_cgroup_values("memory.max"), *_cgroup_values("memory/memory.limit_in_bytes")]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def core_count() -> int:
    """Physical cores: a second thread on a core only competes for the same multipliers."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {
        _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu
        for cpu in allowed
    }
    quotas = [value.split() for value in _cgroup_values("cpu.max")]
    return min(
        [len(cores), *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota != "max")]
    )


def return_freed_memory() -> None:
    """glibc keeps freed memory until it is asked. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_values(name: str) -> Iterator[str]:
    """From this process's control group and each one above it."""
    lines = _read(Path("/proc/self/cgroup")).splitlines()
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return filter(None, (_read(_CGROUPS / group / name) for group in [own, *own.parents]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
