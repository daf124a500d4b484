"""Datasets whose column `n` numbers the rows, and helpers that collect it from a Loader."""

import json
import uuid
from itertools import islice

import fsspec
import numpy as np

import tfrex

STEP_SCHEMA = {
    "steps": {"n": tfrex.Field("int64", (None,)), "blob": tfrex.Field("bytes", (None,))},
}


def write_rows(directory, file_count, rows_per_file, suffix="", first=0, blob_bytes=0):
    for index in range(file_count):
        numbers = first + index * rows_per_file + np.arange(rows_per_file)
        tfrex.write(directory / f"part{index:03}{suffix}", {"n": numbers, "blob": [bytes(blob_bytes)] * rows_per_file})
    return directory


def write_episodes(path, lengths, first=0, blob_bytes=0):
    starts = first + np.cumsum([0, *lengths])
    episodes = [
        {"steps/n": np.arange(start, start + length), "steps/blob": [bytes(blob_bytes)] * length}
        for start, length in zip(starts, lengths, strict=False)
    ]
    tfrex.write(path, episodes, schema={f"steps/{name}": field for name, field in STEP_SCHEMA["steps"].items()})
    return path


def open_rows(source):
    return tfrex.open(source, {"n": "int64"})


def open_steps(source):
    return tfrex.open(source, STEP_SCHEMA).steps()


def copy_to_memory_store(path):
    """Copy a file or a directory to fsspec's in-memory store, which counts as remote, and return the URL."""
    url = f"memory://{uuid.uuid4().hex}"
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        fsspec.filesystem("memory").pipe_file(f"{url}/{file.name}", file.read_bytes())
    return url


def collect_batches(loader, batch_count=None):
    """Return the numbers in each of the next `batch_count` batches, or of the rest of the epoch, without padding."""
    return [batch["n"][batch.get("_valid", ...)].tolist() for batch in islice(loader, batch_count)]


def collect_rows(loader, batch_count=None):
    return [number for batch in collect_batches(loader, batch_count) for number in batch]


def save_state(loader):
    return json.loads(json.dumps(loader.state_dict()))


def create_ranks(dataset, batch_size, world_size, state=None, **options):
    loaders = [
        tfrex.Loader(dataset, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders
