"""DuckDB and Polars over a Dataset."""

import duckdb
import numpy as np
import polars as pl
import pytest

import tfrex
import tfrex.polars
from tests.cluster import data
from tests.support import build_frames, save_records, serialize_example

ROWS = 300_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    dest = tmp_path_factory.mktemp("sql") / "t"
    tfrex.write(dest, {"n": np.arange(ROWS), "tag": np.array(["even", "odd"])[np.arange(ROWS) % 2]}, shards=2)
    return dest


def test_duckdb_queries_a_dataset_again_and_again(path):
    ds = tfrex.open(path)  # noqa: F841
    for _ in range(2):
        assert duckdb.sql("SELECT count(*), max(n) FROM ds WHERE tag = 'even'").fetchall() == [(ROWS // 2, ROWS - 2)]
    assert duckdb.sql("SELECT count(*) FROM ds a JOIN ds b ON a.n = b.n + 1").fetchall() == [(ROWS - 1,)]
    assert duckdb.from_arrow(tfrex.open(path, columns=["tag"])).columns == ["tag"]


def test_polars_queries_a_dataset_again_and_again(path):
    lazy = tfrex.polars.scan(tfrex.open(path))
    for _ in range(2):
        assert lazy.select(pl.len()).collect().item() == ROWS
    assert lazy.join(lazy.select(pl.col("n") + 1), on="n").collect().height == ROWS - 1
    odd = pl.col("tag") == "odd"
    assert lazy.head(200_001).filter(odd).select("n").collect()["n"].to_list() == list(range(1, 200_001, 2))
    assert lazy.filter(odd).head(2).select("tag", "n").collect().rows() == [("odd", 1), ("odd", 3)]
    assert pl.DataFrame(tfrex.open(path, columns=["n"])[5:7]).rows() == [(5,), (6,)]


def test_nothing_is_read_until_a_query_runs(tmp_path):
    (tmp_path / "a").write_bytes(build_frames(serialize_example(n=[1]))[:-1])
    lazy = tfrex.polars.scan(tfrex.open(tmp_path / "a")).filter(pl.col("n") > 0)
    with pytest.raises(Exception, match="truncated"):
        lazy.collect()
    relation = duckdb.from_arrow(tfrex.open(tmp_path / "a", {"n": "int64"})).filter("n > 0")
    with pytest.raises(duckdb.Error, match="truncated"):
        relation.fetchall()


def test_polars_decodes_only_the_columns_of_a_query(tmp_path):
    lazy = tfrex.polars.scan(
        tfrex.open(save_records(tmp_path / "a", [serialize_example(a=[1], b=[0.5])]), {"a": int, "b": int})
    )
    assert lazy.select("a").collect().rows() == [(1,)]
    error_type = pl.exceptions.ComputeError if pl.__version__.startswith("1.") else tfrex.SchemaError
    with pytest.raises(error_type, match="feature 'b'"):
        lazy.collect()


def test_steps_and_nulls_arrive_whole(tmp_path):
    ds = tfrex.open(data.save_sequence_examples(tmp_path / "a"))
    expected = [(1, [0.5, 1.5], b"\xff", [[1, 2, 3], [], [2]]), (2, [2.5], None, None)]
    assert duckdb.from_arrow(ds).fetchall() == tfrex.polars.scan(ds).collect().rows() == expected
