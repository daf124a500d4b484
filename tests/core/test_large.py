"""Sizes that exceed 32 bits."""

import numpy as np
import pytest

import tfrex

pytestmark = pytest.mark.partner  # Needs too much memory and disk space for the quick tests.


def test_reads_batch_over_2_gib_from_file_over_4_gib(tmp_path):
    blob = np.random.default_rng(0).bytes(80_000_000)
    path = tmp_path / "data"
    try:
        tfrex.write(path, ({"n": n, "blob": blob} for n in range(55)))
        assert path.stat().st_size > 1 << 32
        ds = tfrex.open(path, {"n": "int64", "blob": "bytes"}, threads=1)
        assert (len(ds), ds[54]) == (55, {"n": 54, "blob": blob})
        batch = next(ds.arrow_batches(28))
        assert batch.nbytes > 1 << 31 and batch["blob"][27].as_py() == blob
        del batch
        assert [row["n"][0] for row in tfrex.read(path)] == list(range(55))
    finally:
        path.unlink(missing_ok=True)
