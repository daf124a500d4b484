"""Packing and bucketing, against Grain, tf.data and tfrex's own unpacked batches."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.environments import TENSORFLOW, Environment
from benchmarks.features import Feature
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.process import CORE_COUNT, get_peak_megabytes
from benchmarks.tables import Candidate, Comparison, LimitChecks, Measurement
from benchmarks.workloads import Workload

GRAIN = Environment("grain", ("grain==0.2.19",))
ROW_LENGTH, PACKED_BATCH_SIZE = 2048, 32


def _build_features(median_length):
    def generate_tokens(rng):
        length = min(ROW_LENGTH, 1 + int(rng.lognormal(np.log(median_length), 1)))
        return 1 + (50_000 ** rng.random(length)).astype(np.int64)

    return lambda adjust_size: [Feature("tokens", "int64", generate_tokens, (None,))]


DOCUMENTS = Workload("documents", _build_features(200), record_count=1 << 17, distinct_count=1 << 12, batch_size=256)
SHORT_DOCUMENTS = [
    replace(DOCUMENTS, name=f"documents-{millions}m", build_features=_build_features(4), record_count=millions * 10**6)
    for millions in (1, 10)
]


def _time_epoch(create_batches, workload):
    return lambda: workload.record_count if sum(1 for _ in create_batches()) else 0


def prepare_tfrex(strategy, workload):
    import tfrex

    name = workload.features[0].name
    options = {
        "pack": {"batch_size": PACKED_BATCH_SIZE, "batching": tfrex.Pack(name, ROW_LENGTH)},
        "bucket": {"batch_size": workload.batch_size, "batching": tfrex.BucketByLength(name)},
        "unpacked": {"batch_size": workload.batch_size},
    }
    loader = tfrex.Loader(tfrex_jobs.open_dataset(workload), **options[strategy])
    return _time_epoch(lambda: loader, workload)


def prepare_grain(workload):
    import grain

    name = workload.features[0].name
    rows = grain.MapDataset.source(workload.generate_rows()).shuffle(seed=0)
    packed = grain.experimental.ConcatThenSplitIterDataset(
        rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)), length_struct={name: ROW_LENGTH}
    )
    return _time_epoch(lambda: packed.batch(PACKED_BATCH_SIZE), workload)


def prepare_tf_data(workload, buffer_kb):
    import tensorflow as tf

    name, boundaries = workload.features[0].name, [round(8 * 1.25**power) for power in range(25)]
    records = tf_data.open_records(workload, workload.paths, buffer_kb).shuffle(1024).batch(1024)
    specs = {name: tf.io.RaggedFeature(tf.int64)}
    rows = records.map(lambda batch: tf.io.parse_example(batch, specs)[name], CORE_COUNT).unbatch()
    batches = rows.map(lambda row: tf.ensure_shape(row, [None])).bucket_by_sequence_length(
        lambda row: tf.shape(row)[0], boundaries, [workload.batch_size] * (len(boundaries) + 1)
    )
    return _time_epoch(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, workload)


def measure_planning(workload):
    import tfrex

    dataset, name = tfrex_jobs.open_dataset(workload), workload.features[0].name
    start = time.perf_counter()
    loader = tfrex.Loader(dataset, PACKED_BATCH_SIZE, batching=tfrex.Pack(name, ROW_LENGTH))
    assert len(loader) and next(iter(loader))
    yield Measurement("time to the first batch", time.perf_counter() - start, "s", limit=5)
    yield Measurement("peak resident memory", get_peak_megabytes(), "MB", limit=500)


_PACK = Candidate("tfrex", partial(prepare_tfrex, "pack"))

TABLES = [
    Comparison(
        "Packing",
        "Documents per second. tfrex reads and shuffles files, while Grain's packer gets decoded rows from memory.",
        targets={DOCUMENTS: (10, 30)},
        subject=_PACK,
        peers=[Candidate("Grain", prepare_grain, GRAIN)],
    ),
    Comparison(
        "Packing overhead",
        "Packed batches against shuffled ragged batches of the same documents.",
        targets={DOCUMENTS: (0.5, None)},
        subject=_PACK,
        peers=[Candidate("unpacked", partial(prepare_tfrex, "unpacked"))],
    ),
    Comparison(
        "Bucketing",
        "Shuffled, padded batches of 256 documents of similar lengths.",
        targets={DOCUMENTS: (3, None)},
        subject=Candidate("tfrex", partial(prepare_tfrex, "bucket")),
        peers=[Candidate("tf.data", prepare_tf_data, TENSORFLOW, {"buffer_kb": [256]})],
    ),
    LimitChecks(
        "Planning a packed epoch",
        "From `Loader()` to the first batch, with the pass that reads the lengths.",
        SHORT_DOCUMENTS,
        [Candidate("tfrex", measure_planning)],
    ),
]
