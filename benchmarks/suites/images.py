"""The ImageNet training and evaluation recipes on photographs, against tf.data, torchvision and DALI."""

import functools
import io
import os
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import wire
from benchmarks.environments import TENSORFLOW, TORCHVISION, Environment
from benchmarks.features import Feature, make_integer_feature
from benchmarks.libraries import tf_data
from benchmarks.libraries.counting import count_batch_records
from benchmarks.process import CORE_COUNT
from benchmarks.suites.encodings import ImageWorkload
from benchmarks.tables import Candidate, Comparison

DALI = Environment("dali", ("nvidia-dali-cuda130==2.4.0",))
PHOTOGRAPHS = Environment("photographs", ("scikit-image==0.26.0",))
PHOTOGRAPH_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "motorcycle_left.png")
PHOTOGRAPH_NAMES += ("retina.jpg", "rocket.jpg")
CROP_SIZE, RESIZE_SIZE = 224, 256
FRAME_OVERHEAD_BYTES = 16


@functools.cache
def _find_photograph_directory():
    code = "import importlib.util; print(importlib.util.find_spec('skimage').origin)"
    return Path(subprocess.check_output([PHOTOGRAPHS.get_python(), "-c", code], text=True).strip()).parent / "data"


def _build_features(width, options, adjust_size):
    def generate_value(rng):
        from PIL import Image, ImageOps

        photograph = Image.open(_find_photograph_directory() / rng.choice(PHOTOGRAPH_NAMES)).convert("RGB")
        size = width, round(width * rng.uniform(2 / 3, 5 / 6))
        ImageOps.fit(photograph, size, Image.Resampling.LANCZOS).save(stream := io.BytesIO(), "JPEG", **options)
        return stream.getvalue()

    width = adjust_size(width)
    return [Feature("image", "bytes", generate_value), make_integer_feature("label", 1000)]


# ImageNet's files are about 500 pixels wide and 100 KB, and most have no chroma subsampling.
WORKLOADS = [
    ImageWorkload("photos-500px", partial(_build_features, 500, {"quality": 96, "subsampling": 0}), 1536, 32, 64),
    ImageWorkload("photos-1280px", partial(_build_features, 1280, {"quality": 90}), 512, 16, 32),
]


def prepare_tfrex(is_training, workload):
    import tfrex
    from tfrex import image

    value, label = (feature.name for feature in workload.features)
    schema = {value: tfrex.Field("uint8", (None, None, 3), encoding="image"), label: "int64"}
    if is_training:
        transforms = [image.RandomResizedCrop(CROP_SIZE), image.RandomHorizontalFlip()]
    else:
        transforms = [image.Resize(RESIZE_SIZE), image.CenterCrop(CROP_SIZE)]
    dataset = tfrex.open(workload.paths, schema)
    loader = tfrex.Loader(dataset, workload.batch_size, is_training, image_transforms={value: transforms})
    return lambda: count_batch_records(loader, workload)


def prepare_tf_data(is_training, workload, layout, antialias=False):
    """Both recipes decode only the crop, as TensorFlow's reference ResNet does."""
    import tensorflow as tf

    def decode(value):
        shape = tf.image.extract_jpeg_shape(value)
        if is_training:
            begin, size, _ = tf.image.sample_distorted_bounding_box(
                shape,
                tf.zeros((1, 0, 4)),
                min_object_covered=0,
                area_range=(0.08, 1),
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
        else:
            size = tf.fill([3], tf.reduce_min(shape[:2]) * CROP_SIZE // RESIZE_SIZE)
            begin = (shape - size) // 2
        pixels = tf.io.decode_and_crop_jpeg(value, tf.concat([begin[:2], size[:2]], 0), channels=3)
        pixels = tf.cast(tf.image.resize(pixels, (CROP_SIZE, CROP_SIZE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(pixels) if is_training else pixels

    name = workload.features[0].name
    dataset = tf_data.build_pipeline(workload, workload.batch_size, layout, 4096).unbatch()
    dataset = dataset.map(lambda row: {**row, name: decode(row[name])}, CORE_COUNT, deterministic=False)
    dataset = dataset.batch(workload.batch_size).prefetch(tf.data.AUTOTUNE)
    return lambda: count_batch_records(dataset.as_numpy_iterator(), workload)


def prepare_torchvision(is_training, workload, decoder):
    """The files are already in memory and the records parsed, which favors this peer."""
    import torch
    from PIL import Image
    from torchvision.io import decode_jpeg
    from torchvision.transforms import v2

    payloads = [payload for path in workload.paths for payload in wire.read_payloads(path)]
    files = [bytearray(data[data.index(b"\xff\xd8\xff") : data.rindex(b"\xff\xd9") + 2]) for data in payloads]
    if is_training:
        transform = v2.Compose([v2.RandomResizedCrop(CROP_SIZE), v2.RandomHorizontalFlip()])
    else:
        transform = v2.Compose([v2.Resize(RESIZE_SIZE), v2.CenterCrop(CROP_SIZE)])

    def load_image(file):
        if decoder == "Pillow":
            return v2.functional.pil_to_tensor(transform(Image.open(io.BytesIO(file))))
        return transform(decode_jpeg(torch.frombuffer(file, dtype=torch.uint8)))

    loader = torch.utils.data.DataLoader(
        files,
        workload.batch_size,
        is_training,
        num_workers=CORE_COUNT,
        collate_fn=lambda batch: torch.utils.data.default_collate(list(map(load_image, batch))),
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: sum(map(len, loader))


def prepare_dali(is_training, workload):
    from nvidia.dali import fn, pipeline_def, tfrecord

    index_paths = [f"{os.environ['TFREX_BENCH_SCRATCH']}/{shard}.idx" for shard in range(workload.shard_count)]
    for path, index_path in zip(workload.paths, index_paths, strict=True):
        sizes = np.array([len(payload) + FRAME_OVERHEAD_BYTES for payload in wire.read_payloads(path)])
        np.savetxt(index_path, np.column_stack([sizes.cumsum() - sizes, sizes]), "%d")
    value, label = (feature.name for feature in workload.features)
    features = {
        value: tfrecord.FixedLenFeature((), tfrecord.string, ""),
        label: tfrecord.FixedLenFeature([1], tfrecord.int64, 0),
    }

    @pipeline_def(batch_size=workload.batch_size, num_threads=CORE_COUNT, device_id=None, prefetch_queue_depth=2)
    def build_pipeline():
        rows = fn.readers.tfrecord(path=workload.paths, index_path=index_paths, features=features)
        if not is_training:
            pixels = fn.decoders.image(rows[value], device="cpu")
            return fn.resize_crop_mirror(pixels, resize_shorter=RESIZE_SIZE, crop=(CROP_SIZE, CROP_SIZE)), rows[label]
        pixels = fn.decoders.image_random_crop(rows[value], device="cpu", random_area=(0.08, 1))
        return fn.resize_crop_mirror(pixels, size=(CROP_SIZE, CROP_SIZE), mirror=fn.random.coin_flip()), rows[label]

    def run_pass():
        pipeline = build_pipeline()  # A reused pipeline would prefetch batches of the next pass, untimed.
        return sum(len(pipeline.run()[0]) for _ in range(workload.record_count // workload.batch_size))

    return run_pass


def _build_comparisons(recipe, is_training, description):
    subject = Candidate("tfrex", partial(prepare_tfrex, is_training))
    layouts, decoders = {"layout": ["interleave", "serial"]}, {"decoder": ["torchvision.io", "Pillow"]}
    peers = [
        Candidate("tf.data", partial(prepare_tf_data, is_training), TENSORFLOW, layouts),
        Candidate("torchvision", partial(prepare_torchvision, is_training), TORCHVISION, decoders),
    ]
    antialiased = partial(prepare_tf_data, is_training, layout="interleave", antialias=True)
    return [
        Comparison(
            f"Image {recipe}",
            f"{description}, to uint8 batches. TensorFlow keeps its faster defaults: an inexact transform, no "
            "antialiasing, and no check of the data below the crop.",
            dict.fromkeys(WORKLOADS, (1.5, 2)),
            subject,
            peers,
            [Candidate("tf.data, antialiased", antialiased, TENSORFLOW)],
            scales=(1,),
        ),
        Comparison(
            f"Image {recipe} against DALI",
            f"{description}, against DALI's CPU pipeline.",
            dict.fromkeys(WORKLOADS, (1, 1.5)),
            subject,
            [Candidate("DALI", partial(prepare_dali, is_training), DALI)],
            scales=(1,),
        ),
    ]


TABLES = [
    *_build_comparisons("training", True, "A random resized crop of 224 pixels and a random flip"),
    *_build_comparisons("evaluation", False, "A resize to 256 pixels and a center crop of 224"),
]
