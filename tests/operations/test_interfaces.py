"""Each operation gives the expected rows through every interface of a Dataset."""

import pickle

import duckdb
import numpy as np
import polars as pl
import pyarrow.compute as pc
import pytest

import tfrex
from tfrex.distributed.planner import plan_distributed_read

ROWS = [
    {"id": i, "name": f"n{i}", "score": None if i % 4 == 1 else i / 2, "tokens": list(range(i % 5))} for i in range(90)
]


SCHEMA = {
    "id": "int64",
    "name": "string",
    "score": tfrex.Field("float32", optional=True),
    "tokens": tfrex.Field("int64", (None,)),
}


def is_multiple_of_three(batch):
    return batch["id"] % 3 == 0


def add_length(batch):
    return {**batch, "length": batch["tokens"].lengths}


def add_row_length(row):
    return {**row, "length": len(row["tokens"])}


def to_plain_rows(rows):
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()} for row in rows
    ]


def split_batches(batches):
    columns = ({name: column.tolist() for name, column in batch.items()} for batch in batches)
    return [dict(zip(batch, row, strict=True)) for batch in columns for row in zip(*batch.values(), strict=True)]


def sort_rows(rows):
    return sorted(rows, key=lambda row: row["id"])


OPERATIONS = {
    "filter": (lambda a, b: a.filter(is_multiple_of_three, ["id"]), ROWS[:50:3]),
    "expression": (lambda a, b: b.filter(pc.field("score") > 40), [r for r in ROWS if (r["score"] or 0) > 40]),
    "map": (lambda a, b: a.map(add_length), list(map(add_row_length, ROWS[:50]))),
    "select": (lambda a, b: a.select_columns(["name", "id"]), [{"name": f"n{i}", "id": i} for i in range(50)]),
    "concatenate": (lambda a, b: tfrex.concatenate([b, a[:0], a[::-1]]), ROWS[50:] + ROWS[49::-1]),
    "chain": (
        lambda a, b: (
            tfrex.concatenate([a.map(add_length), b.filter(is_multiple_of_three).map(add_length)])
            .filter(pc.field("length") > 1)
            .select_columns(["id", "length"])
        ),
        [{"id": i, "length": i % 5} for i in range(90) if i % 5 > 1 and (i < 50 or i % 3 == 0)],
    ),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operations")
    tfrex.write(directory / "a.tfrecord", ROWS[:50], SCHEMA)
    tfrex.write(directory / "b.tfrecord.gz", ROWS[50:], SCHEMA)
    return directory / "a.tfrecord", directory / "b.tfrecord.gz"


@pytest.fixture(params=OPERATIONS)
def case(request, paths):
    create, expected = OPERATIONS[request.param]
    return create(*map(tfrex.open, paths)), expected


def read_cluster_tasks(dataset):
    plan, tasks = pickle.loads(pickle.dumps(plan_distributed_read(dataset, 2, task_size=500)))
    return [row for task in tasks for batch in plan.batches(task) for row in batch.to_pylist()]


READERS = {
    "rows": lambda dataset: to_plain_rows(iter(dataset)),
    "index": lambda dataset: to_plain_rows(dataset[i] for i in range(len(dataset))),
    "index_list": lambda dataset: to_plain_rows(dataset[np.arange(len(dataset))[::-1]])[::-1],
    "batches": lambda dataset: split_batches(dataset.batches(7)),
    "arrow": lambda dataset: dataset.to_arrow().to_pylist(),
    "arrow_of_subset": lambda dataset: dataset[::-1].to_arrow().to_pylist()[::-1],
    "loader": lambda dataset: split_batches(tfrex.Loader(dataset, 7, shuffle=False)),
    "duckdb": lambda dataset: pl.DataFrame(duckdb.from_arrow(dataset)).to_dicts(),
    "polars": lambda dataset: tfrex.polars.scan(dataset).collect().to_dicts(),
    "pickle": lambda dataset: to_plain_rows(pickle.loads(pickle.dumps(dataset))),
    "pickle_after_count": lambda dataset: len(dataset) and to_plain_rows(pickle.loads(pickle.dumps(dataset))),
    "cluster_tasks": read_cluster_tasks,
}


@pytest.mark.parametrize("reader", READERS)
def test_interface_gives_expected_rows(case, reader):
    dataset, expected = case
    assert READERS[reader](dataset) == expected


def test_write_stores_expected_rows(case, tmp_path):
    dataset, expected = case
    tfrex.write(tmp_path / "copy.tfrecord", dataset)
    assert tfrex.open(tmp_path / "copy.tfrecord").to_arrow().to_pylist() == expected


def test_shuffled_mix_resumes_with_every_row(case):
    dataset, expected = case
    first, second = (tfrex.Loader(tfrex.mix([dataset, dataset]), 4, shuffle_bytes=2000) for _ in range(2))
    batches = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    assert sort_rows(split_batches([*batches, *second])) == sort_rows(expected * 2)


def test_notebook_shows_label(case):
    assert "tfrecord" in case[0]._repr_html_()


@pytest.mark.parametrize(
    ("create_saved", "create_other"),
    [
        (lambda a, b: a.filter(pc.field("id") < 20), lambda a, b: a.filter(pc.field("id") >= 30)),
        (lambda a, b: tfrex.concatenate([a, b]), lambda a, b: tfrex.concatenate([b, a])),
        (lambda a, b: tfrex.concatenate([a[:9], a]), lambda a, b: tfrex.concatenate([a, a[:9]])),
    ],
)
def test_state_of_other_rows_is_refused(paths, create_saved, create_other):
    state = tfrex.Loader(create_saved(*map(tfrex.open, paths)), 4).state_dict()
    with pytest.raises(tfrex.LoaderStateError, match="was saved with"):
        tfrex.Loader(create_other(*map(tfrex.open, paths)), 4).load_state_dict(state)
