"""Arrays and images in bytes values, against tf.data with TensorFlow's decoders."""

import io
from functools import partial

import numpy as np

from benchmarks import wire
from benchmarks.environments import TENSORFLOW
from benchmarks.features import Feature, make_integer_feature
from benchmarks.libraries import tf_data
from benchmarks.libraries.counting import count_batch_records
from benchmarks.paths import DATA_DIRECTORY
from benchmarks.process import CORE_COUNT
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import Workload

OUTPUT_SIZE = (224, 224)
LAYOUTS = {"layout": ["by batch", "by record"]}


class ImageWorkload(Workload):
    @property
    def directory(self):
        """The data directory, named without generating a record, because TensorFlow's environment has no Pillow."""
        return (
            DATA_DIRECTORY / f"{self.name}-v{self.variant}-{self.record_count}-{self.distinct_count}-{self.shard_count}"
        )


def _build_array_features(encoding, row_count, adjust_size):
    row_count = adjust_size(row_count)

    def generate_value(rng):
        content = rng.standard_normal((row_count, 16), np.float32).tobytes()
        if encoding == "raw":
            return content
        shape = b"".join(wire.encode_field(2, b"\x08" + wire.encode_varint(size)) for size in (row_count, 16))
        return b"\x08\x01" + wire.encode_field(2, shape) + wire.encode_field(4, content)

    return [Feature("array", "bytes", generate_value), make_integer_feature("label", 1000)]


def _build_image_features(image_format, height, width, jitter, adjust_size):
    """Return features whose images are multi-scale noise, with about the JPEG bits per pixel of a photograph."""
    height, width = adjust_size(height), adjust_size(width)

    def generate_value(rng):
        from PIL import Image

        size = [round(side * rng.uniform(1 - jitter, 1 + jitter)) for side in (width, height)]
        layers = []
        for cell_size, weight in ((64, 0.4), (16, 0.25), (4, 0.2), (1, 0.15)):
            noise = rng.integers(256, size=(size[1] // cell_size + 1, size[0] // cell_size + 1, 3), dtype=np.uint8)
            layers.append(np.asarray(Image.fromarray(noise).resize(size), np.float32) * weight)
        Image.fromarray(sum(layers).astype(np.uint8)).save(stream := io.BytesIO(), image_format, quality=90)
        return stream.getvalue()

    return [Feature("image", "bytes", generate_value), make_integer_feature("label", 1000)]


ARRAYS = [
    Workload(
        f"{encoding}-{size}",
        partial(_build_array_features, encoding, row_count),
        records,
        distinct_count=1 << 7,
        batch_size=batch_size,
    )
    for encoding in ("raw", "tensor")
    for size, row_count, records, batch_size in (("512B", 8, 1 << 18, 1024), ("64kB", 1024, 1 << 12, 64))
]


def _make_image_workload(name, image_format, size, record_count, distinct_count, batch_size, jitter=0):
    build_features = partial(_build_image_features, image_format, *size, jitter)
    return ImageWorkload(name, build_features, record_count, distinct_count, batch_size)


RESIZED = [
    _make_image_workload("jpeg-500px", "JPEG", (375, 500), 1 << 11, distinct_count=64, batch_size=64, jitter=0.2),
    _make_image_workload("jpeg-1280px", "JPEG", (960, 1280), 1 << 9, distinct_count=16, batch_size=16, jitter=0.2),
]
FIXED = [
    _make_image_workload("jpeg-256px", "JPEG", (256, 256), 1 << 13, distinct_count=64, batch_size=64),
    _make_image_workload("png-256px", "PNG", (256, 256), 1 << 10, distinct_count=64, batch_size=64),
    _make_image_workload("png-32px", "PNG", (32, 32), 1 << 15, distinct_count=256, batch_size=256),
]


def _is_resized(workload):
    return workload.name in [resized.name for resized in RESIZED]


def _generate_first_value(workload):
    return workload.features[0].generate_value(np.random.default_rng(0))


def _get_array_shape(workload):
    return len(_generate_first_value(workload)) // 64, 16  # A tensor's header is shorter than a row.


def prepare_tfrex(workload):
    import tfrex
    from tfrex.codec.encodings import images

    kind = workload.name.partition("-")[0]
    if kind in ("raw", "tensor"):
        field = tfrex.Field("float32", _get_array_shape(workload), encoding=kind)
    elif _is_resized(workload):
        field = tfrex.Field("uint8", (None, None, 3), encoding="image", resize=OUTPUT_SIZE)
    else:
        field = tfrex.Field("uint8", (*images.probe_image(_generate_first_value(workload)).size, 3), encoding="image")
    value, label = workload.features
    schema = {value.name: field, label.name: "int64"}
    return lambda: count_batch_records(tfrex.open(workload.paths, schema=schema).batches(workload.batch_size), workload)


def prepare_tf_data(workload, layout, downscale=False):
    """The decoding is a parallel map: over whole batches, or over records between an unbatch and a batch."""
    import tensorflow as tf

    kind, name = workload.name.partition("-")[0], workload.features[0].name
    shape = _get_array_shape(workload) if kind in ("raw", "tensor") else None

    def decode(value):
        if kind == "raw":
            return tf.reshape(tf.io.decode_raw(value, tf.float32), (-1,) * value.shape.rank + shape)
        if kind == "tensor":
            return tf.ensure_shape(tf.io.parse_tensor(value, tf.float32), shape)
        if downscale:
            max_ratio = tf.reduce_min(tf.image.extract_jpeg_shape(value)[:2] // OUTPUT_SIZE)
            choices = [partial(tf.io.decode_jpeg, value, 3, ratio) for ratio in (1, 2, 4, 8)]
            image = tf.switch_case(tf.reduce_sum(tf.cast(max_ratio >= [2, 4, 8], tf.int32)), choices)
        else:
            image = (tf.io.decode_png if kind == "png" else tf.io.decode_jpeg)(value, 3)
        return tf.cast(tf.image.resize(image, OUTPUT_SIZE), tf.uint8) if _is_resized(workload) else image

    def decode_all(values):
        dtype = tf.uint8 if shape is None else tf.float32
        return decode(values) if kind == "raw" else tf.map_fn(decode, values, fn_output_signature=dtype)

    options = {"num_parallel_calls": CORE_COUNT, "deterministic": False}
    dataset = tf_data.build_pipeline(workload, workload.batch_size, "interleave", 4096)
    if layout == "by batch":
        dataset = dataset.map(lambda batch: {**batch, name: decode_all(batch[name])}, **options)
    else:
        dataset = dataset.unbatch().map(lambda row: {**row, name: decode(row[name])}, **options)
        dataset = dataset.batch(workload.batch_size)
    dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return lambda: count_batch_records(dataset.as_numpy_iterator(), workload)


def _build_comparison(title, description, targets, other_peers=()):
    peer = Candidate("tf.data", prepare_tf_data, TENSORFLOW, LAYOUTS)
    # A smaller set is only a few batches, so thread startup would dominate.
    return Comparison(title, description, targets, Candidate("tfrex", prepare_tfrex), [peer, *other_peers], scales=(1,))


TABLES = [
    _build_comparison(
        "Arrays in bytes",
        "Batches of a fixed-shape float32 `raw` or `tensor` field, against `decode_raw` and `parse_tensor`.",
        dict.fromkeys(ARRAYS, (3, None)),
    ),
    _build_comparison(
        "Resized JPEGs",
        "JPEGs of differing sizes to uint8 batches of 224 by 224, against `decode_jpeg` and `resize`. TensorFlow keeps "
        "its faster defaults, an inexact transform and no antialiasing.",
        dict.fromkeys(RESIZED, (1, 2)),
        [Candidate("tf.data, choosing a `ratio`", partial(prepare_tf_data, downscale=True), TENSORFLOW, LAYOUTS)],
    ),
    _build_comparison(
        "Fixed-size images",
        "uint8 batches, against `decode_jpeg` and `decode_png`.",
        dict.fromkeys(FIXED, (1.3, 2)),
    ),
]
