"""The core count, temporary files and peak memory of a candidate's process."""

import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import Workload

_AVAILABLE_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Set TFREX_BENCH_CORES where a CPU quota allows fewer cores than the process can see.
CORE_COUNT = int(os.environ.get("TFREX_BENCH_CORES", _AVAILABLE_CORE_COUNT))


def create_temp_directory() -> str:
    """Return an empty directory, which the runner removes after this process exits."""
    return tempfile.mkdtemp(dir=os.environ.get("TFREX_BENCH_SCRATCH"))


def create_output_path(workload: Workload) -> Path:
    """Return an output path for a timed pass. The harness removes the file after each pass."""
    return Path(create_temp_directory(), f"output{workload.suffix}")


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process, in MB."""
    status = Path("/proc/self/status")
    # Prefer VmHWM, because on Linux `ru_maxrss` includes the parent's peak.
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
