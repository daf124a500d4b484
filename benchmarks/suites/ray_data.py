"""Ray Data on this machine, against Ray's own reader and writer."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np

from benchmarks import wire
from benchmarks.libraries import tfrex_jobs
from benchmarks.libraries.local_cluster import CLUSTER, restart_in_namespace, start_ray
from benchmarks.process import CORE_COUNT, create_temp_directory
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import TABULAR

BLOCKS = {"blocks": [2 * CORE_COUNT, CORE_COUNT]}
# Small steps, since Ray's fixed cost per job inflates the predicted time of a much larger size.
SCALES = [2.0**power for power in range(-6, 1)]


@functools.cache
def get_ray():
    restart_in_namespace()
    return start_ray(create_temp_directory(), CORE_COUNT)


def prepare_tfrex_read(workload):
    get_ray()
    import tfrex.ray

    def run_pass():
        os.environ["TFREX_CACHE"] = create_temp_directory()
        return tfrex.ray.read(workload.paths).materialize().count()

    return run_pass


def prepare_ray_read(workload, blocks):
    ray = get_ray()
    return lambda: ray.data.read_tfrecords(workload.paths, override_num_blocks=blocks).materialize().count()


def prepare_write(write, workload, blocks):
    """Return a pass that writes the dataset. Records are counted once, in setup, as that is slower than writing."""
    ray = get_ray()
    import pyarrow as pa

    table = tfrex_jobs.open_dataset(workload).to_arrow()
    # `write_tfrecords` rejects strings with 64-bit offsets.
    table = table.cast(pa.schema(f.with_type(pa.string()) if f.type == pa.large_string() else f for f in table.schema))
    row_chunks = np.array_split(np.arange(len(table)), blocks)
    dataset = ray.data.from_arrow([table.take(rows) for rows in row_chunks])
    directory = Path(create_temp_directory())
    write(dataset, str(directory))
    record_count = sum(1 for path in directory.glob("[!_.]*") for _ in wire.read_payloads(path))
    shutil.rmtree(directory)

    def run_pass():
        write(dataset, create_temp_directory())
        return record_count

    return run_pass


def write_with_tfrex(dataset, directory):
    import tfrex.ray

    tfrex.ray.write(dataset, directory)


def write_with_ray(dataset, directory):
    dataset.write_tfrecords(directory)


TABLES = [
    Comparison(
        "Reading in Ray Data",
        "Into the object store, with Ray and its workers already started. tfrex's time includes inferring the schema.",
        targets={TABULAR: (10, None)},
        subject=Candidate("tfrex.ray.read", prepare_tfrex_read, CLUSTER),
        peers=[Candidate("read_tfrecords", prepare_ray_read, CLUSTER, BLOCKS)],
        scales=SCALES,
    ),
    Comparison(
        "Writing from Ray Data",
        "From the object store, with Ray and its workers already started.",
        targets={TABULAR: (10, None)},
        subject=Candidate("tfrex.ray.write", functools.partial(prepare_write, write_with_tfrex), CLUSTER, BLOCKS),
        peers=[Candidate("write_tfrecords", functools.partial(prepare_write, write_with_ray), CLUSTER, BLOCKS)],
        scales=SCALES,
    ),
]
