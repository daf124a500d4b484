"""An Arrow table to one file, against tfx-bsl's encoder."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from benchmarks.environments import TFX_BSL
from benchmarks.libraries import tf_data, tfx
from benchmarks.process import create_output_path
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import EMBEDDINGS, GZIP, IMAGES, TABULAR, TINY, TOKENS


@functools.lru_cache(1)
def build_arrow_table(workload, lists_only):
    """Return the workload as a table in one chunk. tfx-bsl takes only list columns, with bytes for text."""
    import pyarrow as pa

    rows = replace(workload, record_count=workload.distinct_count).generate_rows()
    columns = {}
    for feature in workload.features:
        values = [row[feature.name] for row in rows]
        arrow_type = pa.type_for_alias("binary" if feature.dtype == "bytes" else feature.dtype)
        if lists_only:
            values = values if feature.shape else [[value] for value in values]
            arrow_type = pa.large_list(pa.large_binary() if feature.dtype in ("string", "bytes") else arrow_type)
        elif feature.shape:
            arrow_type = pa.list_(arrow_type, feature.shape[0] or -1)
        columns[feature.name] = pa.array(values, arrow_type)
    return pa.table(columns).take(np.arange(workload.record_count) % workload.distinct_count)


def prepare_tfrex(workload):
    import tfrex

    table, path = build_arrow_table(workload, lists_only=False), create_output_path(workload)

    def run_pass():
        tfrex.write(path, table)
        return path

    return run_pass


def prepare_tfx_bsl(workload, threads, batch):
    from tfx_bsl.coders.example_coder import RecordBatchToExamples

    batches = build_arrow_table(workload, lists_only=True).to_batches(tfx.get_batch_size(workload.batch_size, batch))
    path = create_output_path(workload)

    def run_pass():
        encoded = tfx.map_in_threads(RecordBatchToExamples, batches, threads)
        return tf_data.write_payloads(workload, path, itertools.chain.from_iterable(encoded))

    return run_pass


TABLES = [
    Comparison(
        "Writing an Arrow table",
        "`write` to one file, against `RecordBatchToExamples` and `TFRecordWriter` (gzip at level 1, its fastest).",
        targets={TINY: (10, 20), TABULAR: (8, 12), TOKENS: (2.5, 4), EMBEDDINGS: (5, 8), IMAGES: (2, 3), GZIP: (8, 15)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("tfx-bsl", prepare_tfx_bsl, TFX_BSL, tfx.SETTINGS)],
    )
]
