"""TensorFlow's reader and writer, with the settings to tune."""

from pathlib import Path

from benchmarks.process import CORE_COUNT
from benchmarks.workloads import Workload

# Every layout batches before it parses, which is several times faster than parsing single records.
SETTINGS = {
    "layout": ["interleave", "interleave+map", "parallel map", "parallel reads", "serial"],
    "buffer_kb": [256, 4096],
}


def open_records(workload: Workload, paths, buffer_kb: int, **options):
    import tensorflow as tf

    compression = "GZIP" if workload.gzip else ""
    return tf.data.TFRecordDataset(paths, compression, buffer_size=buffer_kb << 10, **options)


def build_pipeline(workload: Workload, batch_size: int, layout: str, buffer_kb: int, shuffle: int = 0):
    """Return a dataset of parsed batches, in nondeterministic order.

    "interleave" reads, batches and parses several shards at once, and "interleave+map" leaves the parsing to a parallel
    map. "parallel reads" interleaves single records. "parallel map" and "serial" read one shard at a time.
    """
    import tensorflow as tf

    spec = {}
    for feature in workload.selected_features:
        dtype = tf.string if feature.dtype == "bytes" else tf.as_dtype(feature.dtype)
        ragged = None in feature.shape
        default = ("" if dtype == tf.string else 0) if feature.optional else None
        spec[feature.name] = (
            tf.io.RaggedFeature(dtype) if ragged else tf.io.FixedLenFeature(feature.shape, dtype, default)
        )

    def read_batches(paths, **options):
        dataset = open_records(workload, paths, buffer_kb, **options)
        return (dataset.shuffle(shuffle) if shuffle else dataset).batch(batch_size)

    def parse_batches(batches, parallel: bool):
        options = {"num_parallel_calls": CORE_COUNT, "deterministic": False} if parallel else {}
        return batches.map(lambda batch: tf.io.parse_example(batch, spec), **options)

    def interleave_shards(read):
        shards = tf.data.Dataset.from_tensor_slices(workload.paths)
        return shards.interleave(read, cycle_length=CORE_COUNT, num_parallel_calls=CORE_COUNT, deterministic=False)

    match layout:
        case "interleave":
            dataset = interleave_shards(lambda path: parse_batches(read_batches(path), parallel=False))
        case "interleave+map":
            dataset = parse_batches(interleave_shards(read_batches), parallel=True)
        case "parallel reads":
            dataset = parse_batches(read_batches(workload.paths, num_parallel_reads=CORE_COUNT), parallel=True)
        case _:
            dataset = parse_batches(read_batches(workload.paths), parallel=layout == "parallel map")
    return dataset.prefetch(tf.data.AUTOTUNE)


def write_payloads(workload: Workload, path: Path, payloads) -> Path:
    """Write payloads with `TFRecordWriter`. Gzip is at level 1, its fastest, which compresses about as tfrex does."""
    import tensorflow as tf

    options = tf.io.TFRecordOptions("GZIP", compression_level=1) if workload.gzip else None
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for payload in payloads:
            writer.write(payload)
    return path
