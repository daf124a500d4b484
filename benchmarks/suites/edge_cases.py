"""Reading and writing of unusual workloads, which the code was not tuned for."""

import itertools
from dataclasses import replace

import numpy as np

from benchmarks.environments import TENSORFLOW, TFRECORD
from benchmarks.features import (
    Feature,
    make_bytes_feature,
    make_float_feature,
    make_integer_feature,
    make_optional,
    make_vector_feature,
)
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.process import CORE_COUNT
from benchmarks.suites import arrow_batches, rows, write_rows
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import TABULAR, TINY, Workload

STEP_COUNT = 1000


def _build_sparse_features(adjust_size):
    return [make_optional(make_float_feature(f"key_{index}"), 0.01) for index in range(adjust_size(2000))]


def _build_mostly_missing_features(adjust_size):
    return [make_optional(feature, 0.1) for feature in TABULAR.build_features(adjust_size)]


def _build_negative_features(adjust_size):
    return [Feature("deltas", "int64", lambda rng: rng.integers(-1000, 1000, 200), (200,))]


ONE_COLUMN = replace(TABULAR, name="one-column", columns=1)
BATCHES_OF_ONE = replace(TINY, name="batch-size-1", batch_size=1, record_count=1 << 16)
WORKLOADS = [
    Workload("sparse-keys", _build_sparse_features, record_count=1 << 15, distinct_count=1 << 9),
    replace(TABULAR, name="new-key-order", shuffled_keys=True),
    Workload("mostly-missing", _build_mostly_missing_features, record_count=1 << 19, distinct_count=1 << 12),
    Workload("negative", _build_negative_features, record_count=1 << 16, distinct_count=1 << 9),
    Workload(
        "50-mb",
        lambda adjust_size: [make_bytes_feature("scan", 50_000_000, 50_000_000)],
        8,
        distinct_count=1,
        batch_size=1,
        shard_count=2,
    ),
    replace(TINY, name="tiny-files", record_count=30_000, distinct_count=1 << 10, shard_count=10_000),
]


class SequenceWorkload(Workload):
    """Each feature is a feature list of many steps."""

    def generate(self, directory):
        rng = np.random.default_rng(self.variant)
        lists = {f.name: [f.generate_value(rng) for _ in range(STEP_COUNT)] for f in self.features}
        from tfrex import Steps, write

        row = {name: Steps(steps) for name, steps in lists.items()}
        write(directory / "data", itertools.repeat(row, self.record_count), shards=self.shard_count)
        for shard, path in zip(sorted(directory.iterdir()), self.paths, strict=True):
            shard.rename(directory / path.rpartition("/")[2])


LONG_SEQUENCES = SequenceWorkload(
    "long-sequences",
    lambda adjust_size: [make_integer_feature("action", 100), make_vector_feature("state", 8)],
    1 << 12,
    1,
    32,
)


def prepare_tfrex_sequences(workload):
    import tfrex

    schema = {name: replace(field, sequence=True) for name, field in tfrex_jobs.build_schema(workload).items()}
    return lambda: sum(map(len, tfrex.open(workload.paths, schema).arrow_batches(workload.batch_size)))


def prepare_tf_data_sequences(workload, buffer_kb):
    import tensorflow as tf

    spec = {f.name: tf.io.FixedLenSequenceFeature(f.shape, tf.as_dtype(f.dtype)) for f in workload.features}
    batches = tf_data.open_records(workload, workload.paths, buffer_kb).batch(workload.batch_size)
    parsed = batches.map(
        lambda batch: tf.io.parse_sequence_example(batch, None, spec)[2], num_parallel_calls=CORE_COUNT
    )
    return lambda: sum(len(next(iter(lengths.values()))) for lengths in parsed.prefetch(2))


def prepare_without_schema(workload):
    return lambda: tfrex_jobs.open_uncached_dataset(workload).to_arrow().num_rows


TF_SETTINGS = {"layout": ["interleave", "parallel map", "serial"], "buffer_kb": [256]}
TABLES = [
    Comparison(
        "Edge cases: Arrow batches",
        "As in the `arrow_batches` suite. `to_arrow` with no schema and an empty cache is shown for reference.",
        targets=dict.fromkeys([*WORKLOADS, ONE_COLUMN, BATCHES_OF_ONE], (1, 2)),
        subject=Candidate("tfrex", tfrex_jobs.prepare_arrow_batches),
        peers=[Candidate("tf.data", arrow_batches.prepare_tf_data, TENSORFLOW, TF_SETTINGS)],
        references=[Candidate("with inference", prepare_without_schema)],
        scales=(1 / 8, 1),
    ),
    Comparison(
        "Edge cases: long sequences",
        f"Two feature lists of {STEP_COUNT:,} steps, against `parse_sequence_example` in a parallel map.",
        targets={LONG_SEQUENCES: (1, 2)},
        subject=Candidate("tfrex", prepare_tfrex_sequences),
        peers=[Candidate("tf.data", prepare_tf_data_sequences, TENSORFLOW, {"buffer_kb": [4096]})],
    ),
    Comparison(
        "Edge cases: rows",
        "`tfrex.read`, against the peers that need no schema either.",
        targets={workload: (1.5 if workload.name == "tiny-files" else 1, 2) for workload in WORKLOADS},
        subject=Candidate("tfrex", rows.prepare_without_schema),
        peers=[
            Candidate("tfrecord", rows.prepare_tfrecord, TFRECORD),
            Candidate("tfrecord-lite", rows.prepare_tfrecord_lite, TFRECORD),
        ],
        scales=(1 / 8, 1),
    ),
    Comparison(
        "Edge cases: writing dict rows",
        "As in the `write_rows` suite.",
        targets=dict.fromkeys(
            [workload for workload in WORKLOADS if workload.name not in ("tiny-files", "new-key-order")], (1, 2)
        ),
        subject=Candidate("tfrex", write_rows.prepare_tfrex),
        peers=[Candidate("TensorFlow", write_rows.prepare_tensorflow, TENSORFLOW)],
    ),
]
