"""Raw records at random indices, against ArrayRecord."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import wire
from benchmarks.environments import ARRAY_RECORD
from benchmarks.libraries.counting import count_rows
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import EMBEDDINGS, IMAGES, TABULAR, TINY, TOKENS

WORKLOADS = [
    replace(w, record_count=min(w.record_count, 1 << 17), shard_count=1)
    for w in (TINY, TABULAR, TOKENS, EMBEDDINGS, IMAGES)
]
READER_SETTINGS = {"parallelism": ["0", "auto"], "buffer_kb": [4, 32]}


def get_read_count(workload):
    return min(workload.record_count, 1 << 14)


def generate_requests(workload, batch_size):
    """Return the same random indices for every candidate, in lists of `batch_size`."""
    indices = np.random.default_rng(0).permutation(workload.record_count)[: get_read_count(workload)].tolist()
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def prepare_tfrex(workload, batch_size):
    import tfrex

    dataset, requests = tfrex.open(workload.paths, message=bytes), generate_requests(workload, batch_size)
    len(dataset)  # Builds the index, as ArrayRecord's writer does.
    if batch_size == 1:
        return lambda: count_rows(dataset[index] for (index,) in requests)
    return lambda: sum(len(dataset[request]) for request in requests)


def prepare_array_record(workload, batch_size, parallelism, buffer_kb):
    from array_record.python.array_record_module import ArrayRecordReader

    options = f"readahead_buffer_size:0,max_parallelism:{parallelism}"
    reader = ArrayRecordReader(convert_to_array_record(workload), options, file_reader_buffer_size=buffer_kb << 10)
    requests = generate_requests(workload, batch_size)
    return lambda: sum(len(reader.read(request)) for request in requests)


def convert_to_array_record(workload):
    from array_record.python.array_record_module import ArrayRecordWriter

    path = workload.directory / ".array_record"
    if not path.exists():
        staging_path = path.with_suffix(".tmp")
        writer = ArrayRecordWriter(str(staging_path), "group_size:1,uncompressed")
        for payload in wire.read_payloads(workload.paths[0]):
            writer.write(payload)
        writer.close()
        staging_path.rename(path)
    return str(path)


TABLES = [
    Comparison(
        f"Random records, {label}",
        "Payloads from one indexed file, against the same payloads in ArrayRecord (`group_size:1`, uncompressed).",
        targets=dict.fromkeys(WORKLOADS, (2, None)),
        subject=Candidate("tfrex", partial(prepare_tfrex, batch_size=batch_size)),
        peers=[
            Candidate(
                "ArrayRecord", partial(prepare_array_record, batch_size=batch_size), ARRAY_RECORD, READER_SETTINGS
            )
        ],
        scales=[1],
        get_expected_count=get_read_count,
    )
    for label, batch_size in [("one per call", 1), ("256 per call", 256)]
]
