"""The default number of threads: this process's share of the cores that it may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_MAX_DEFAULT_THREADS = 16


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or by default this process's share of the cores."""
    if threads is not None:
        if threads < 0:
            raise ValueError(f"threads must be 0 or more, found {threads}")
        return max(threads, 1)
    machine_cores = os.cpu_count() or 1
    allowed_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine_cores
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's count of processes on this machine.
    process_count = max(1, int(local_world_size)) if local_world_size.isdecimal() else 1
    # The processes share one cgroup. Each may be pinned to its own cores, so the affinity mask is not divided.
    shared_cores = min(machine_cores, *read_cgroup_limits(), math.inf)
    return max(1, min(allowed_cores, math.ceil(shared_cores / process_count), _MAX_DEFAULT_THREADS))


@cache
def read_cgroup_limits(root: Path = Path("/")) -> list[float]:
    """Return the CPU quotas and cpuset sizes, in cores, of this process's cgroups and their ancestors."""
    limits = []
    for directory in _iter_cgroup_directories(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
            with suppress(OSError, ValueError):  # No limit is "max" or -1.
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                limits += [quota / period] if quota > 0 else []
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            with suppress(OSError, ValueError):  # For example "0-3,8".
                ranges = [item.split("-") for item in (directory / name).read_text().split(",")]
                limits.append(sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges))
    return limits


def _iter_cgroup_directories(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or {"cpu", "cpuset"} & set(controllers.split(",")):
                group = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))
