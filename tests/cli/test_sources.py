"""A glob that the shell has expanded into several arguments."""

import pytest

from tests.cli.command import tfrex
from tests.support import save_records


@pytest.fixture
def shard_paths(tmp_path):
    return [save_records(tmp_path / f"d-0000{index}-of-00003", [b"a"]) for index in range(3)]


def test_a_missing_shard_is_an_error_unless_partial(shard_paths, tmp_path):
    (tmp_path / "d-00002-of-00003").unlink()
    assert "1 of 3 shards missing" in tfrex("reshard", *shard_paths[:2], tmp_path / "out", code=1).err
    assert tfrex("reshard", *shard_paths[:2], tmp_path / "out", "--partial", "--json").json["records"] == 2


def test_a_subset_of_a_complete_set_is_read(shard_paths):
    assert tfrex("count", *shard_paths[:2]).out == "2\n"
