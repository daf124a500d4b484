"""Shuffled batches of RLDS steps, against TensorFlow Datasets."""

import io
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.environments import Environment
from benchmarks.paths import DATA_DIRECTORY
from benchmarks.process import CORE_COUNT, get_peak_megabytes
from benchmarks.tables import Candidate, Comparison, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import Workload

TFDS = Environment("tfds", ("tensorflow-cpu==2.21.0", "tensorflow-datasets==4.9.10", "importlib_resources", "pillow"))
STEP_COUNT, IMAGE_SIZE, CAMERAS = 200, 256, ("front", "side", "wrist")
SHUFFLE_BUFFER_SIZE = 10_000


@dataclass(frozen=True)
class EpisodeWorkload(Workload):
    """`record_count` episodes that reuse `distinct_count` JPEGs. The two fields are the window sizes of a row."""

    frame_count: int = 1
    action_count: int = 1
    has_transform: bool = False

    @property
    def directory(self) -> Path:
        return DATA_DIRECTORY / f"rlds-v{self.variant}-{self.record_count}-{self.distinct_count}-{self.shard_count}"

    def generate(self, directory: Path) -> None:
        import tfrex

        rng = np.random.default_rng(self.variant)
        frames = [generate_jpeg(rng) for _ in range(self.distinct_count)]
        camera = tfrex.Field("uint8", (IMAGE_SIZE, IMAGE_SIZE, 3), encoding="image")
        step = {"action": tfrex.Field("float32", 7), "episode": "int64", "instruction": "string"}
        step["observation"] = {"state": tfrex.Field("float32", 14), **dict.fromkeys(CAMERAS, camera)}

        def generate_episode(episode_index):
            camera_frames = {
                name: [frames[index] for index in rng.integers(len(frames), size=STEP_COUNT)] for name in CAMERAS
            }
            steps = {
                "action": rng.random((STEP_COUNT, 7)),
                "episode": [episode_index] * STEP_COUNT,
                "instruction": ["Stack"] * STEP_COUNT,
            }
            return {"steps": {**steps, "observation": {"state": rng.random((STEP_COUNT, 14)), **camera_frames}}}

        episodes = [generate_episode(episode_index) for episode_index in range(self.record_count)]
        tfrex.write_tfds(directory, {"train": episodes}, "robot", {"steps": step}, shards=self.shard_count)


def generate_jpeg(rng) -> bytes:
    """Return smooth shapes with slight noise at TensorFlow's default quality: about 20 kB, like a photograph."""
    from PIL import Image

    shapes = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize(
        (IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC
    )
    pixels = np.clip(np.asarray(shapes) + rng.normal(0, 2, (IMAGE_SIZE, IMAGE_SIZE, 1)), 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=95)
    return stream.getvalue()


def standardize_episode(episode):
    """Drop the first step, and make the actions relative to the previous ones."""
    steps = episode["steps"]
    action, front = steps["action"][1:] - steps["action"][:-1], steps["observation"]["front"][1:]
    return {"steps": {"action": action, "episode": steps["episode"][1:], "observation": {"front": front}}}


def build_tfrex_batches(workload, **options):
    import tfrex

    columns = ["steps/observation/front", "steps/action", "steps/episode"]
    offsets = {"observation/front": range(1 - workload.frame_count, 1), "action": range(workload.action_count)}
    steps = tfrex.open(workload.directory, columns=columns).steps(
        offsets if workload.frame_count > 1 else None, transform=standardize_episode if workload.has_transform else None
    )
    return tfrex.Loader(steps, workload.batch_size, **options)


def build_tfds_batches(workload, decode="each", readers=CORE_COUNT):
    """Parse only the selected features, and decode frames after the shuffle, per row or per batch (`decode`)."""
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    # PartialDecoding cannot select inside a Dataset feature. A Sequence of the selected features reads the same keys.
    builder = tfds.builder_from_directory(workload.directory)
    step = builder.info.features["steps"].feature
    selected_features = {
        "observation": {"front": step["observation"]["front"]},
        "action": step["action"],
        "episode": step["episode"],
    }
    builder.info._features = tfds.features.FeaturesDict({"steps": tfds.features.Sequence(selected_features)})
    decoders = {"steps": {"observation": {"front": tfds.decode.SkipDecoding()}}}
    config = tfds.ReadConfig(try_autocache=False, interleave_cycle_length=readers, interleave_block_length=1)
    episodes = builder.as_dataset("train", shuffle_files=True, read_config=config, decoders=decoders)

    def split_episode(episode):
        steps = (standardize_episode(episode) if workload.has_transform else episode)["steps"]
        if workload.frame_count == 1:
            return tf.data.Dataset.from_tensor_slices(steps)
        index = tf.range(tf.shape(steps["action"])[0])[:, None]

        def gather_window(column, offsets):
            return tf.gather(column, tf.clip_by_value(index + offsets, 0, tf.shape(column)[0] - 1))

        front = gather_window(steps["observation"]["front"], tf.range(1 - workload.frame_count, 1))
        action = gather_window(steps["action"], tf.range(workload.action_count))
        return tf.data.Dataset.from_tensor_slices({**steps, "observation": {"front": front}, "action": action})

    def decode_images(files):
        if not files.shape.rank:
            return tf.io.decode_jpeg(files, channels=3)
        if files.shape[0] is None:
            return tf.map_fn(decode_images, files, fn_output_signature=tf.uint8)
        return tf.stack([decode_images(file) for file in tf.unstack(files)])

    def decode_rows(rows):
        def decode_frames(row):
            return {**row, "observation": {"front": decode_images(row["observation"]["front"])}}

        return rows.map(decode_frames, num_parallel_calls=CORE_COUNT, deterministic=False)

    steps = episodes.flat_map(split_episode).shuffle(SHUFFLE_BUFFER_SIZE)
    size = workload.batch_size
    return (decode_rows(steps).batch(size) if decode == "each" else decode_rows(steps.batch(size))).prefetch(2)


def count_steps(batches) -> int:
    return sum(len(batch["action"]) for batch in batches)


def prepare_tfrex(workload):
    batches = build_tfrex_batches(workload)
    return lambda: count_steps(batches)


def prepare_tfds(workload, **setting):
    batches = build_tfds_batches(workload, **setting)
    return lambda: count_steps(batches)


def time_first_batch(make_batches, workload):
    start = time.perf_counter()
    next(iter(make_batches(workload)))
    return time.perf_counter() - start


def measure_epochs(name, batches, workload, epoch_count, limits):
    peaks, episode_counts = [], []
    for _ in range(epoch_count):
        steps = 0
        for batch in batches:
            steps += len(batch["episode"])
            episode_counts.append(len(np.unique(batch["episode"])))
        check_count(steps, workload.record_count * STEP_COUNT)
        peaks.append(get_peak_megabytes())
    yield Measurement(f"{name}: peak resident memory", peaks[-1], "MB", limits[0])
    yield Measurement(f"{name}: growth from epoch 1 to epoch {epoch_count}", peaks[-1] - peaks[0], "MB", limits[1])
    yield Measurement(f"{name}: distinct episodes in a batch", float(np.mean(episode_counts)), "episodes")


def count_read_bytes() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure_index_scaling(workload):
    """Each file has 1,000 episodes of 10 steps with a 64-byte frame, so that the index dominates the time."""
    import tfrex

    schema = {"steps": {"action": tfrex.Field("float32", (None,)), "frame": tfrex.Field("bytes", (None,))}}
    episode = {"steps/action": np.zeros(10, np.float32), "steps/frame": [bytes(64)] * 10}
    for episode_count in (1_000, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            tfrex.write(f"{directory}/data", [episode] * episode_count, shards=episode_count // 1000)
            paths = [Path(path) for path in tfrex.write_index(directory, steps=True) if ".steps." in path]
            size = sum(path.stat().st_size for path in paths) / 1e6
            seconds = time_first_batch(lambda path: tfrex.Loader(tfrex.open(path, schema).steps()), directory)
        yield Measurement(f"tfrex: step index of {episode_count:,} episodes", size, "MB")
        yield Measurement(f"tfrex: first batch of {episode_count:,} indexed episodes", seconds, "s")


def measure_tfrex(workload):
    for name, options in {"cold, with num_batches": {"num_batches": 100}, "cold": {}, "indexed": {}}.items():
        start_bytes = count_read_bytes()
        seconds = time_first_batch(partial(build_tfrex_batches, **options), workload)
        yield Measurement(f"tfrex: first batch, {name}", seconds, "s")
        yield Measurement(f"tfrex: read before the first batch, {name}", (count_read_bytes() - start_bytes) / 1e6, "MB")
    yield from measure_epochs("tfrex", build_tfrex_batches(workload), workload, 3, (500, 100))


def measure_tfds(workload):
    yield Measurement("TFDS: first batch, with its imports", time_first_batch(build_tfds_batches, workload), "s")
    yield Measurement("TFDS: first batch, once imported", time_first_batch(build_tfds_batches, workload), "s")
    yield from measure_epochs("TFDS", build_tfds_batches(workload), workload, 2, (None, None))


SINGLE = EpisodeWorkload("steps", list, record_count=32, distinct_count=64, batch_size=64)
WINDOWS = replace(SINGLE, name="step-windows", frame_count=2, action_count=4)
TRANSFORMED = replace(WINDOWS, name="step-transform", has_transform=True)

TABLES = [
    Comparison(
        "RLDS steps",
        "Steps per second, in shuffled batches of 64, from episodes of 200 steps with three 256x256 JPEG cameras, of "
        "which one is decoded. `step-windows` has two frames and four actions in each row, and `step-transform` "
        "also transforms each episode. TensorFlow uses its "
        "fast, inexact JPEG transform, and tfrex the exact one.",
        targets=dict.fromkeys([SINGLE, WINDOWS, TRANSFORMED], (1.5, 2)),
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("TFDS", prepare_tfds, TFDS, {"decode": ["each", "batch"], "readers": [CORE_COUNT, 1]})],
        scales=(1,),
        get_expected_count=lambda workload: workload.record_count * (STEP_COUNT - workload.has_transform),
    ),
    LimitChecks(
        "RLDS memory, latency and shuffle quality",
        "The same steps, from 128 episodes. Memory is the whole process's. TFDS shuffles 10,000 steps, and tfrex all "
        "of them. The index is also measured on up to 100,000 small episodes.",
        [replace(SINGLE, name="steps-large", record_count=128)],
        [
            Candidate("tfrex", measure_tfrex),
            Candidate("tfrex index", measure_index_scaling),
            Candidate("TFDS", measure_tfds, TFDS),
        ],
    ),
]
