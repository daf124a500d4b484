"""Convert an RLDS dataset to LeRobot's v3.0 format. Frames are copied as they are stored, without re-encoding.

Usage: python examples/rlds_to_lerobot.py SOURCE OUTPUT_DIRECTORY --fps 10
Load the result with `LeRobotDataset("local/name", root=OUTPUT_DIRECTORY)`. It needs pandas.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import tfrex

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
FILES_PER_CHUNK, FILE_MEGABYTES, SAMPLE_FRAMES = 1000, 100, 200
INDEX_FEATURES = {"timestamp": "float32"} | dict.fromkeys(
    ["frame_index", "episode_index", "index", "task_index"], "int64"
)


def get_value(row, name):
    for key in name.split("/"):
        row = row[key]
    return row


def to_arrow_column(values):
    """LeRobot stores a vector of width 1 as a scalar."""
    values = values.reshape(len(values), -1)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.shape[1] > 1 else values[:, 0]


def compute_image_statistics(steps, name):
    """Return the statistics of each channel, in [0, 1], from evenly spaced frames."""
    rows = steps[:: max(1, len(steps) // SAMPLE_FRAMES)]
    pixels = np.stack([get_value(row, name)[::4, ::4] for row in rows]).transpose(3, 0, 1, 2) / 255
    reductions = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    return {key: reduce(pixels, axis=(1, 2, 3))[:, None, None] for key, reduce in reductions.items()} | {
        "count": len(rows)
    }


def convert(source, output_directory, fps, split="train", state="observation/state", task="language_instruction"):
    vectors = {"observation.state": state, "action": "action"}
    fields = tfrex.open(source, split=split).steps().schema.leaves()
    images = {name: field for name, field in fields.items() if field.encoding == "image" and field.dtype == "uint8"}
    cameras = {f"observation.images.{name.rpartition('/')[2]}": name for name in images if name[0] != "_"}
    columns = [f"steps/{name}" for name in (*vectors.values(), *cameras.values(), task)]
    steps = tfrex.open(source, split=split, columns=columns).steps()
    as_bytes = {f"steps/{name}": tfrex.Field("bytes", (None,)) for name in cameras.values()}
    output_directory.mkdir(parents=True)

    tasks, episodes, frame_count, file_count, file_bytes, writer = {}, [], 0, 0, 0, None
    for episode in tfrex.open(source, split=split, columns=columns, overrides=as_bytes):
        values = episode["steps"]
        texts = [text.decode() if isinstance(text, bytes) else text for text in get_value(values, task)]
        if not (length := len(texts)):
            continue
        table = pa.table(
            {key: to_arrow_column(get_value(values, name)) for key, name in vectors.items()}
            | {key: [{"bytes": data, "path": ""} for data in get_value(values, name)] for key, name in cameras.items()}
            | {
                "timestamp": (np.arange(length) / fps).astype(np.float32),
                "frame_index": np.arange(length),
                "episode_index": np.full(length, len(episodes)),
                "index": frame_count + np.arange(length),
                "task_index": [tasks.setdefault(text, len(tasks)) for text in texts],
            }
        )
        if writer is None or file_bytes + table.nbytes > FILE_MEGABYTES << 20:
            if writer is not None:
                writer.close()
            chunk_index, file_index = divmod(file_count, FILES_PER_CHUNK)
            path = output_directory / DATA_PATH.format(chunk_index=chunk_index, file_index=file_index)
            path.parent.mkdir(parents=True, exist_ok=True)
            writer, file_count, file_bytes = pq.ParquetWriter(path, table.schema), file_count + 1, 0
        writer.write_table(table)
        episodes.append(
            {"episode_index": len(episodes), "tasks": list(dict.fromkeys(texts)), "length": length}
            | {"data/chunk_index": chunk_index, "data/file_index": file_index}
            | {"dataset_from_index": frame_count, "dataset_to_index": frame_count + length}
            | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        )
        frame_count, file_bytes = frame_count + length, file_bytes + table.nbytes
    if writer is None:
        raise ValueError(f"split {split!r} of {source} has no steps")
    writer.close()

    features = {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in INDEX_FEATURES.items()}
    statistics, first_step = {}, steps[0]
    vector_statistics = tfrex.compute_statistics(steps, vectors.values())
    for key, name in vectors.items():
        features[key] = {"dtype": fields[name].dtype, "shape": [np.size(get_value(first_step, name))], "names": None}
        statistics[key] = {label: np.ravel(value) for label, value in vector_statistics[name].items()}
    for key, name in cameras.items():
        shape = get_value(first_step, name).shape
        features[key] = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
        statistics[key] = {label: np.atleast_1d(v) for label, v in compute_image_statistics(steps, name).items()}
    info = {"codebase_version": "v3.0", "robot_type": None, "fps": fps, "features": features}
    info |= {"total_episodes": len(episodes), "total_frames": frame_count, "total_tasks": len(tasks)}
    info |= {"splits": {"train": f"0:{len(episodes)}"}, "data_path": DATA_PATH, "video_path": None}
    info |= {"chunks_size": FILES_PER_CHUNK, "data_files_size_in_mb": FILE_MEGABYTES, "video_files_size_in_mb": 200}

    metadata_directory = output_directory / "meta"
    (metadata_directory / "episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(episodes), metadata_directory / "episodes/chunk-000/file-000.parquet")
    pd.DataFrame({"task_index": tasks.values()}, index=list(tasks)).to_parquet(metadata_directory / "tasks.parquet")
    (metadata_directory / "stats.json").write_text(json.dumps(statistics, indent=2, default=np.ndarray.tolist))
    (metadata_directory / "info.json").write_text(json.dumps(info, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--fps", type=int, required=True, help="the control frequency, which RLDS does not store")
    parser.add_argument("--split", default="train")
    parser.add_argument("--state", default="observation/state", help="the step field with the robot's state")
    parser.add_argument("--task", default="language_instruction", help="the step field with the task's text")
    convert(**vars(parser.parse_args()))
