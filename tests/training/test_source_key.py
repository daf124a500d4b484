"""`mix(source_key=)`."""

import numpy as np
import pytest

import tfrex


@pytest.fixture
def datasets(tmp_path):
    for index in range(3):
        tfrex.write(tmp_path / str(index), {"origin": np.full(10, index)})
    return [tfrex.open(tmp_path / str(index)) for index in range(3)]


def test_source_key_is_the_index_in_datasets_despite_a_weight_of_zero(datasets):
    batches = list(tfrex.Loader(tfrex.mix(datasets, [1, 0, 2], source_key="dataset"), 4, remainder="pad"))
    origins = np.concatenate([batch["origin"] for batch in batches])
    assert set(origins) == {0, 2}
    np.testing.assert_array_equal(np.concatenate([batch["dataset"] for batch in batches]), origins)


def test_source_key_must_be_a_new_name(datasets):
    with pytest.raises(ValueError, match="source_key must be a new field name, found 'origin'"):
        tfrex.mix(datasets, source_key="origin")
