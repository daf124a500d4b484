"""The default thread count, on simulated machines."""

import os

import pytest

from tfrex.concurrency import thread_budget


@pytest.mark.parametrize(
    ("affinity", "limits", "local_world_size", "expected"),
    [
        (12, [], "", 12),
        (64, [2.5], "", 3),
        (64, [], "8", 8),
        (8, [], "8", 8),  # Each process is pinned to its own cores.
        (16, [16], "8", 2),
        (64, [4], "8", 1),
    ],
)
def test_the_default_is_this_process_share_of_64_cores(monkeypatch, affinity, limits, local_world_size, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(thread_budget, "read_cgroup_limits", lambda: limits)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local_world_size)
    assert thread_budget.resolve_thread_count(None) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "250000 100000\n"}, [2.5]),
        ("0::/", {"cpuset.cpus.effective": "0-3,8\n"}, [5]),
        ("2:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "30\n", "cpu,cpuacct/cpu.cfs_period_us": "10\n"}, [3]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_limits_are_read_from_both_cgroup_versions(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_budget.read_cgroup_limits(tmp_path) == expected
