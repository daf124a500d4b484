"""A filter on one column, against tf.data."""

from benchmarks.environments import TENSORFLOW
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.libraries.counting import count_batch_records, find_dense_feature
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import TABULAR

THRESHOLD = 0.5


def prepare_tfrex(workload):
    name = find_dense_feature(workload)

    def run():
        dataset = tfrex_jobs.open_dataset(workload).filter(lambda batch: batch[name] > THRESHOLD, columns=[name])
        assert count_batch_records(dataset.batches(workload.batch_size), workload)
        return workload.record_count

    return run


def prepare_tf_data(workload, form, **setting):
    import tensorflow as tf

    name = find_dense_feature(workload)
    batches = tf_data.build_pipeline(workload, workload.batch_size, **setting)
    if form == "filter":
        dataset = batches.unbatch().filter(lambda row: row[name] > THRESHOLD).batch(workload.batch_size)
    else:
        dataset = batches.map(
            lambda batch: {key: tf.boolean_mask(column, batch[name] > THRESHOLD) for key, column in batch.items()},
            num_parallel_calls=tf.data.AUTOTUNE,
        )
    dataset = dataset.prefetch(tf.data.AUTOTUNE)

    def run():
        assert count_batch_records(dataset.as_numpy_iterator(), workload)
        return workload.record_count

    return run


TABLES = [
    Comparison(
        "Filter",
        "Input records per second, for batches of the rows whose first column exceeds a threshold. `tf.data` parses "
        "batches, and then applies either `Dataset.filter` to rows or `boolean_mask` to batches.",
        targets={TABULAR: (5, None)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("tf.data", prepare_tf_data, TENSORFLOW, {"form": ["mask", "filter"], **tf_data.SETTINGS})],
    )
]
