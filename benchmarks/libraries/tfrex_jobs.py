"""tfrex jobs that several suites share, with the default thread count."""

import os

from benchmarks.process import create_temp_directory
from benchmarks.timing import TimedPass
from benchmarks.workloads import Workload


def build_schema(workload: Workload) -> dict:
    import tfrex

    return {f.name: tfrex.Field(f.dtype, f.shape, optional=f.optional) for f in workload.selected_features}


def open_dataset(workload: Workload):
    """Open the workload with its schema given."""
    import tfrex

    return tfrex.open(workload.paths, schema=build_schema(workload))


def open_uncached_dataset(workload: Workload):
    """Open the workload with no schema and an empty index cache."""
    import tfrex

    os.environ["TFREX_CACHE"] = create_temp_directory()
    return tfrex.open(workload.paths)


def prepare_arrow_batches(workload: Workload) -> TimedPass:
    return lambda: sum(batch.num_rows for batch in open_dataset(workload).arrow_batches(workload.batch_size))
