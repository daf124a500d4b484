"""A whole Arrow table from files with no cached index, against tfx-bsl's decoder."""

from benchmarks.environments import TFX_BSL
from benchmarks.libraries import tf_data, tfrex_jobs, tfx
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import IMAGES, STANDARD


def prepare_tfrex(workload):
    return lambda: tfrex_jobs.open_uncached_dataset(workload).to_arrow().num_rows


def prepare_tfx_bsl(workload, threads, batch):
    from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

    dataset = tf_data.open_records(workload, workload.paths, buffer_kb=256)
    dataset = dataset.batch(tfx.get_batch_size(workload.batch_size, batch)).prefetch(2)
    decoder = ExamplesToRecordBatchDecoder()

    def run_pass():
        payloads = (records.tolist() for records in dataset.as_numpy_iterator())
        batches = list(tfx.map_in_threads(decoder.DecodeBatch, payloads, threads))
        return sum(map(len, batches))

    return run_pass


TABLES = [
    Comparison(
        "Arrow table, schema inferred",
        "`to_arrow` with no schema and an empty index cache, against `ExamplesToRecordBatchDecoder` with no schema, "
        "fed by `tf.data`. Both keep all of the data in memory.",
        targets=dict.fromkeys(STANDARD, (3, None)) | {IMAGES: (1, None)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("tfx-bsl", prepare_tfx_bsl, TFX_BSL, tfx.SETTINGS)],
    )
]
