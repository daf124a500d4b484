"""`tfrex.io`'s parse functions and writer, against the same script run with TensorFlow."""

import importlib
import itertools
from functools import partial
from pathlib import Path

from benchmarks import wire
from benchmarks.environments import TENSORFLOW
from benchmarks.libraries.counting import count_batch_records, count_rows
from benchmarks.process import create_temp_directory
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import EMBEDDINGS, IMAGES, TABULAR, TINY, TOKENS

WORKLOADS = (TINY, TABULAR, TOKENS, EMBEDDINGS, IMAGES)


def _load_inputs(library, workload):
    tf = importlib.import_module(library)
    specs = {}
    for feature in workload.features:
        dtype = tf.string if feature.dtype == "bytes" else getattr(tf, feature.dtype)
        ragged = None in feature.shape
        specs[feature.name] = tf.io.RaggedFeature(dtype) if ragged else tf.io.FixedLenFeature(feature.shape, dtype)
    return tf, specs, list(itertools.chain.from_iterable(map(wire.read_payloads, workload.paths)))


def _to_numpy(result):
    return (result.values.numpy(), result.row_splits.numpy()) if hasattr(result, "row_splits") else result.numpy()


def prepare_parse_example(library, workload, traced=False):
    tf, specs, payloads = _load_inputs(library, workload)
    batch_size = workload.batch_size
    batches = [payloads[start : start + batch_size] for start in range(0, len(payloads), batch_size)]
    parse = partial(tf.io.parse_example, features=specs)
    if traced:
        parse = tf.function(parse, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)

    def parse_to_numpy(batch):
        return {name: _to_numpy(result) for name, result in parse(tf.constant(batch) if traced else batch).items()}

    return lambda: count_batch_records(map(parse_to_numpy, batches), workload)


def prepare_parse_single_example(library, workload):
    tf, specs, payloads = _load_inputs(library, workload)
    return lambda: count_rows(tf.io.parse_single_example(payload, specs) for payload in payloads)


def prepare_dataset_iteration(library, workload):
    tf = importlib.import_module(library)
    return lambda: count_rows(record.numpy() for record in tf.data.TFRecordDataset(workload.paths))


def prepare_dataset_batches(library, workload, parallel=False):
    tf, specs, _ = _load_inputs(library, workload)
    dataset = tf.data.TFRecordDataset(workload.paths).batch(workload.batch_size)
    dataset = dataset.map(partial(tf.io.parse_example, features=specs), tf.data.AUTOTUNE if parallel else None)
    batches = dataset.prefetch(tf.data.AUTOTUNE) if parallel else dataset
    return lambda: count_batch_records(
        ({name: _to_numpy(result) for name, result in batch.items()} for batch in batches), workload
    )


def prepare_writer(library, workload):
    tf, _, payloads = _load_inputs(library, workload)
    path = Path(create_temp_directory(), "data")

    def run_pass():
        with tf.io.TFRecordWriter(str(path)) as writer:
            for payload in payloads:
                writer.write(payload)
        path.unlink()
        return len(payloads)

    return run_pass


def _build_candidates(function, **settings):
    return {
        "subject": Candidate("tfrex.io", partial(function, "tfrex")),
        "peers": [Candidate("tf.io", partial(function, "tensorflow"), TENSORFLOW, settings)],
    }


TABLES = [
    Comparison(
        "parse_example",
        "From lists of payloads in memory to NumPy results. TensorFlow runs eagerly or in a `tf.function`.",
        targets={**dict.fromkeys(WORKLOADS, (2, None)), IMAGES: (1, None)},
        scales=(1 / 64, 1 / 8),
        **_build_candidates(prepare_parse_example, traced=[False, True]),
    ),
    Comparison(
        "parse_single_example",
        "One eager call for each payload in memory.",
        targets=dict.fromkeys(WORKLOADS, (10, None)),
        scales=(1 / 1024, 1 / 64),
        **_build_candidates(prepare_parse_single_example),
    ),
    Comparison(
        "TFRecordDataset, iterating",
        "`record.numpy()` for each record.",
        targets=dict.fromkeys(WORKLOADS, (2, None)),
        scales=(1 / 256, 1 / 16),
        **_build_candidates(prepare_dataset_iteration),
    ),
    Comparison(
        "TFRecordDataset, parsing batches",
        "`batch(n).map(parse_example)`, with or without a parallel map and a prefetch.",
        targets=dict.fromkeys(WORKLOADS, (2, None)),
        scales=(1 / 16, 1 / 4),
        subject=Candidate("tfrex.data", partial(prepare_dataset_batches, "tfrex", parallel=True)),
        peers=_build_candidates(prepare_dataset_batches, parallel=[False, True])["peers"],
    ),
    Comparison(
        "TFRecordWriter",
        "One call for each serialized record, uncompressed.",
        targets={TINY: (2, None), EMBEDDINGS: (1, None)},
        scales=(1 / 64, 1 / 8),
        **_build_candidates(prepare_writer),
    ),
]
