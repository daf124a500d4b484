"""A state that a release saved gives the rows that were left in its epoch. The samples never change.

Each sample holds a state from two ranks with batches of 7, and the rows that each rank then delivered in that release.
"""

import gzip
import json

import pytest

import tfrex
from tests.support import ROOT, build_frames, serialize_example
from tests.training.training_data import (
    collect_rows,
    copy_to_memory_store,
    create_ranks,
    open_rows,
    open_steps,
    save_state,
)

SAMPLES = ROOT / "tests/data/stored-loader-states"
SHUFFLE_BYTES = {"many_compressed": 1000}
LAYOUTS = [
    "plain",
    "remote",
    "compressed",
    "many_compressed",
    "split",
    "steps",
    "compressed_steps",
    "remote_steps",
    "mix",
]


def create_datasets(directory):
    for name in ("rows", "episodes"):
        (directory / name).write_bytes(gzip.decompress((SAMPLES / f"{name}.gz").read_bytes()))
    (directory / "many").mkdir()
    for index in range(70):  # At level 0, the size of a file does not depend on the version of zlib.
        records = build_frames(*(serialize_example(n=[1000 + 2 * index + row]) for row in range(2)))
        (directory / f"many/{index:02}.gz").write_bytes(gzip.compress(records, compresslevel=0))
    plain, compressed, many = map(open_rows, (directory / "rows", SAMPLES / "rows.gz", directory / "many"))
    return {
        "plain": plain,
        "remote": open_rows(copy_to_memory_store(directory / "rows")),
        "compressed": compressed,
        "many_compressed": many,
        "split": compressed.random_split([0.7, 0.3], seed=1)[0],
        "steps": open_steps(directory / "episodes"),
        "compressed_steps": open_steps(SAMPLES / "episodes.gz"),
        "remote_steps": open_steps(copy_to_memory_store(directory / "episodes")),
        "mix": tfrex.mix([plain[:30], tfrex.mix([compressed[30:], many], [3, 1])], [1, 3], length=190),
    }


def get_options(layout):
    return {"seed": 5, "shuffle_bytes": SHUFFLE_BYTES.get(layout, 3 << 20), "threads": 1}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return create_datasets(tmp_path_factory.mktemp("stored"))


def load_sample(version, layout):
    return json.loads((SAMPLES / f"version-{version}.json").read_text())[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("version", [1, 2])
def test_each_rank_continues_in_the_same_order(datasets, version, layout):
    sample = load_sample(version, layout)
    loaders = create_ranks(datasets[layout], 7, 2, sample["state"], **get_options(layout))
    assert [collect_rows(loader) for loader in loaders] == sample["rows"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_version_1_epoch_survives_resizing_and_saving_again(datasets, layout):
    sample = load_sample(1, layout)
    loaders = create_ranks(datasets[layout], 4, 3, sample["state"], **get_options(layout))
    rows = [row for loader in loaders for row in collect_rows(loader, 2)]
    rows += collect_rows(*create_ranks(datasets[layout], 5, 1, save_state(loaders[0]), **get_options(layout)))
    assert sorted(rows) == sorted(sample["rows"][0] + sample["rows"][1])


@pytest.mark.parametrize(("saved_layout", "layout"), [("plain", "remote"), ("remote", "plain")])
def test_a_version_1_state_loads_in_another_store(datasets, saved_layout, layout):
    sample = load_sample(1, saved_layout)
    loaders = create_ranks(datasets[layout], 7, 2, sample["state"], **get_options(layout))
    assert [collect_rows(loader) for loader in loaders] == sample["rows"]


def test_the_epoch_after_a_version_1_epoch_has_the_current_order(datasets):
    options = get_options("compressed")
    resumed = create_ranks(datasets["compressed"], 7, 2, load_sample(1, "compressed")["state"], **options)[0]
    collect_rows(resumed)
    fresh = create_ranks(datasets["compressed"], 7, 2, **options)[0]
    fresh.set_epoch(resumed.epoch)
    assert collect_rows(resumed) == collect_rows(fresh)
