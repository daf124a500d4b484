"""Typical TensorFlow scripts. Each takes the library as `tf` and a directory from `write_inputs`."""

import io

import numpy as np
from PIL import Image

from tests.support import save_records, serialize_example

SHARD_LENGTHS = (5, 2, 4)
SCRIPTS = {}


def encode_image(seed, image_format, shape=(6, 8, 3), dtype=np.uint8):
    stream = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype)
    Image.fromarray(pixels).save(stream, image_format)
    return stream.getvalue()


def write_inputs(directory):
    records = [
        serialize_example(
            {"id": [index], "score": [index * 0.75], "name": [b"row %d" % index], "png": [encode_image(index, "PNG")]}
            | {"tokens": np.arange(index % 4), "raw": [np.arange(index, index + 6, dtype="<f4").tobytes()]},
            {"frames": [[b"a" * step] for step in range(index % 3 + 1)]},
        )
        for index in range(sum(SHARD_LENGTHS))
    ]
    for shard, stop in enumerate(np.cumsum(SHARD_LENGTHS)):
        save_records(directory / f"data-{shard:05d}-of-00003", records[stop - SHARD_LENGTHS[shard] : stop])
    save_records(directory / "compressed.gz", records, "gzip")
    truncated = save_records(directory / "truncated", records[:3])
    truncated.write_bytes(truncated.read_bytes()[:-9])


def register_script(script):
    SCRIPTS[script.__name__] = script
    return script


def open_shards(tf, directory, **options):
    return tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{directory}/data-*")), **options)


def open_ids(tf, directory, **options):
    specs = {"id": tf.io.FixedLenFeature([], tf.int64)}
    return open_shards(tf, directory, **options).map(lambda record: tf.io.parse_single_example(record, specs)["id"])


def build_specs(tf):
    return {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "score": tf.io.FixedLenFeature([1], tf.float32),
        "name": tf.io.FixedLenFeature([], tf.string),
        "tokens": tf.io.VarLenFeature(tf.int64),
    }


@register_script
def inspect_first_records(tf, directory):
    records = tf.data.TFRecordDataset(f"{directory}/data-00000-of-00003").take(3)
    return [
        tf.train.Example.FromString(record.numpy()).features.feature["id"].int64_list.value[0] for record in records
    ]


@register_script
def read_compressed_file(tf, directory):
    return tf.data.TFRecordDataset([f"{directory}/compressed.gz"], compression_type="GZIP").as_numpy_iterator().next()


@register_script
def read_a_file_twice(tf, directory):
    return list(tf.data.TFRecordDataset(tf.constant([f"{directory}/data-00001-of-00003"] * 2)).batch(3))


@register_script
def interleave_files(tf, directory):
    return [list(open_ids(tf, directory, num_parallel_reads=count)) for count in (1, 2, 3, 5)]


@register_script
def select_elements(tf, directory):
    ids = open_ids(tf, directory)
    selections = ids.skip(2).take(5), ids.shard(3, 1), ids.take(-1), ids.skip(-1), ids.filter(lambda x: x % 2 == 1)
    return [list(selection.as_numpy_iterator()) for selection in selections]


@register_script
def repeat_and_batch(tf, directory):
    ids = open_ids(tf, directory)
    pipelines = ids.repeat(2).batch(8), ids.repeat().batch(8).take(4), ids.batch(4, drop_remainder=True).batch(2)
    return [list(pipeline) for pipeline in (*pipelines, ids.repeat(0), ids.take(0).repeat())]


@register_script
def shuffle_all_elements(tf, directory):
    return sorted(open_ids(tf, directory).shuffle(4, seed=1).as_numpy_iterator())


@register_script
def parse_and_then_batch(tf, directory):
    parsed = open_shards(tf, directory).map(lambda x: tf.io.parse_single_example(x, build_specs(tf)), tf.data.AUTOTUNE)
    return list(parsed.batch(4).prefetch(tf.data.experimental.AUTOTUNE))


@register_script
def batch_and_then_parse(tf, directory):
    def parse(batch):
        parsed = tf.io.parse_example(batch, build_specs(tf))
        return {"tokens": tf.sparse.to_dense(parsed["tokens"], default_value=-1), "name": parsed["name"]}, parsed["id"]

    batches = open_shards(tf, directory).batch(4).map(parse, num_parallel_calls=2).prefetch(1)
    return list(batches.map(lambda features, label: [features, label + 1]).as_numpy_iterator())


@register_script
def decode_images_and_arrays(tf, directory):
    def parse(record):
        parsed = tf.io.parse_single_example(
            record, {key: tf.io.FixedLenFeature([], tf.string) for key in ("png", "raw")}
        )
        pixels = tf.cast(tf.io.decode_png(parsed["png"], channels=3), tf.float32) / 256.0
        return pixels, tf.reshape(tf.io.decode_raw(parsed["raw"], tf.float32), [-1, 3]), 1, "text"

    return list(open_shards(tf, directory).map(parse).batch(3))


@register_script
def batch_ragged_feature_lists(tf, directory):
    def parse(record):
        return tf.io.parse_single_sequence_example(record, None, {"frames": tf.io.RaggedFeature(tf.string)})[1][
            "frames"
        ]

    return [batch.to_list() for batch in open_shards(tf, directory).map(parse).batch(4)]


@register_script
def read_elements_of_results(tf, directory):
    parsed = tf.io.parse_example(next(iter(open_shards(tf, directory).batch(4))), build_specs(tf))
    columns = parsed["id"], parsed["name"], parsed["score"], parsed["tokens"].values, parsed["id"] > 1
    return [[value.numpy() for value in column] for column in columns], parsed["score"][2, 0].numpy()


@register_script
def catch_data_loss(tf, directory):
    count = 0
    try:
        for _ in tf.data.TFRecordDataset(f"{directory}/truncated"):
            count += 1
    except tf.errors.DataLossError:
        return count
    return "no error"


@register_script
def create_constants(tf, directory):
    values = 1, 2**40, 1.5, True, "é", [[1, 2], [3, 4]], [b"a", b"bc"], [], np.arange(3.0)
    shaped = tf.constant(7, shape=[2, 3]), tf.constant(range(6), tf.float64, (3, 2)), tf.constant([2**40], tf.int64)
    return [*map(tf.constant, values), *shaped, tf.constant(0.1, tf.float64), tf.constant(["a"], tf.string)]


@register_script
def cast_and_reshape(tf, directory):
    casts = tf.cast([1.9, -1.9], tf.int32), tf.cast([255, 256, 257], tf.uint8), tf.cast([0, 2], tf.bool)
    tokens = tf.io.parse_example(next(iter(open_shards(tf, directory).batch(4))), build_specs(tf))["tokens"]
    return [*casts, tf.cast(tokens, tf.float32), tf.reshape([7], []), tf.reshape(range(6), tf.constant([2, -1]))]


@register_script
def decode_image_formats(tf, directory):
    grey16, rgba = encode_image(1, "PNG", (4, 5), np.uint16), encode_image(2, "PNG", (4, 5, 4))
    gif = encode_image(3, "GIF", (4, 5))
    return [
        *(tf.io.decode_png(grey16, dtype=dtype) for dtype in (tf.uint8, tf.uint16)),
        *(tf.io.decode_image(rgba, channels) for channels in (None, 3, 4)),
        *(tf.io.decode_image(gif, expand_animations=expand) for expand in (True, False)),
        tf.io.decode_image(encode_image(4, "BMP")),
        tf.image.decode_jpeg(rgba, channels=3),
        np.round(np.asarray(tf.io.decode_image(rgba, dtype=tf.float32)), 5),
    ]
