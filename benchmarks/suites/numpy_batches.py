"""NumPy batches, against tf.data's NumPy iterator."""

from benchmarks.environments import TENSORFLOW
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.libraries.counting import count_batch_records
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import STANDARD


def prepare_tfrex(workload):
    return lambda: count_batch_records(tfrex_jobs.open_dataset(workload).batches(workload.batch_size), workload)


def prepare_tf_data(workload, **setting):
    dataset = tf_data.build_pipeline(workload, workload.batch_size, **setting)
    return lambda: count_batch_records(dataset.as_numpy_iterator(), workload)


TABLES = [
    Comparison(
        "NumPy batches",
        "`batches` with a schema, against `tf.data` with `as_numpy_iterator`, at the same batch size.",
        targets=dict.fromkeys(STANDARD, (2, None)),
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("tf.data", prepare_tf_data, TENSORFLOW, tf_data.SETTINGS)],
    )
]
