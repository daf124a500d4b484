"""In every layout, a rank's rows are a fresh sample of the whole dataset in each epoch.

Each dataset is eight windows large, and has 10 classes, sorted either within each file or across the files.
"""

from itertools import combinations

import numpy as np
import pytest

import tfrex
from tests.training.training_data import (
    collect_rows,
    copy_to_memory_store,
    open_rows,
    open_steps,
    write_episodes,
    write_rows,
)

ROW_COUNT, CLASS_COUNT, SHUFFLE_BYTES = 12_800, 10, 192 << 10
LAYOUTS = [
    *[("gzip", file_count) for file_count in (1, 5, 32, 64, 200)],
    ("zlib", 40),
    ("plain", 32),
    ("remote", 32),
    ("steps", 32),
    ("mix", 32),
]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: f"{layout[0]}-{layout[1]}")
def layout(request, tmp_path_factory):
    """Return the dataset, and the number of rows in each of its files."""
    (kind, file_count), directory = request.param, tmp_path_factory.mktemp("layout")
    rows_per_file = ROW_COUNT // file_count
    if kind == "steps":
        for index in range(file_count):
            write_episodes(directory / f"{index:02}.gz", [10] * (rows_per_file // 10), index * rows_per_file, 100)
        return open_steps(directory), rows_per_file
    write_rows(
        directory, file_count, rows_per_file, {"plain": "", "remote": "", "zlib": ".zlib"}.get(kind, ".gz"), 0, 25
    )
    dataset = open_rows(copy_to_memory_store(directory) if kind == "remote" else directory)
    return tfrex.mix([dataset[:6400], dataset[6400:]]) if kind == "mix" else dataset, rows_per_file


def measure_class_error(rows, period):
    """Return the total variation distance of the classes from uniform, if they are sorted within each `period` rows."""
    counts = np.bincount(np.array(rows) % period * CLASS_COUNT // period, minlength=CLASS_COUNT)
    return np.abs(counts / len(rows) - 1 / CLASS_COUNT).sum() / 2


@pytest.mark.parametrize(("rank", "world_size"), [(0, 8), (4, 5), (13, 32)])
def test_a_rank_gets_a_fresh_sample_of_all_classes(layout, rank, world_size):
    dataset, rows_per_file = layout
    loader = tfrex.Loader(dataset, 100, rank=rank, world_size=world_size, shuffle_bytes=SHUFFLE_BYTES, threads=1)
    epochs = [collect_rows(loader) for _ in range(3)]
    # A rank that sees only three classes has an error of 0.7. For 64 independent draws, the expected error is 0.15.
    assert max(measure_class_error(rows, period) for rows in epochs for period in (rows_per_file, ROW_COUNT)) < 0.25
    overlap = np.mean([len(set(first) & set(second)) / len(first) for first, second in combinations(epochs, 2)])
    assert abs(overlap - 1 / world_size) < 0.15


def test_the_first_batch_holds_all_classes(layout):
    dataset, rows_per_file = layout
    rows = collect_rows(tfrex.Loader(dataset, 500, shuffle_bytes=SHUFFLE_BYTES, threads=1), 1)
    assert max(measure_class_error(rows, period) for period in (rows_per_file, ROW_COUNT)) < 0.25
