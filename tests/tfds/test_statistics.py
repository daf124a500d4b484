"""`compute_statistics` against NumPy."""

import numpy as np
import pytest

import tfrex
from tests.tfds.conftest import LENGTHS
from tfrex import Field

STATES = np.array([[episode, step] for episode, length in enumerate(LENGTHS) for step in range(length)])


def assert_statistics_match(statistics, values):
    values = np.asarray(values, np.float64)
    expected = {"count": len(values), **{name: getattr(values, name)(axis=0) for name in ("mean", "std", "min", "max")}}
    expected |= {"q01": np.quantile(values, 0.01, axis=0), "q99": np.quantile(values, 0.99, axis=0)}
    assert statistics.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(statistics[name], value, rtol=1e-7, err_msg=name)


def test_episodes_and_steps_have_the_statistics_of_all_steps_without_decoding_images(robot, monkeypatch):
    monkeypatch.delattr("tfrex.codec.encodings.images.decode")
    by_episode = tfrex.compute_statistics(tfrex.open(robot), ["steps/observation"])
    assert list(by_episode) == ["steps/observation/state"]
    assert_statistics_match(by_episode["steps/observation/state"], STATES)
    by_step = tfrex.compute_statistics(tfrex.open(robot).steps(with_index=True))
    assert list(by_step) == ["observation/state", "action"]
    assert_statistics_match(by_step["observation/state"], STATES)


def test_missing_values_are_excluded(tmp_path):
    schema = {"steps": {"time": Field("int64", (None,)), "force": Field("float32", (None,), optional=True)}}
    schema["score"] = Field("float32", optional=True)
    episodes = [{"steps": {"time": [0, 1]}}, {"steps": {"time": [0, 1], "force": [2, 5]}, "score": 3}]
    tfrex.write(tmp_path / "episodes", episodes, schema)
    dataset = tfrex.open(tmp_path / "episodes", schema)
    assert_statistics_match(tfrex.compute_statistics(dataset, "score")["score"], [3])
    assert_statistics_match(tfrex.compute_statistics(dataset.steps(), "force")["force"], [2, 5])


def test_a_large_mean_does_not_cancel_the_deviation_and_nan_affects_one_dimension(tmp_path):
    values = np.random.default_rng(0).normal(1e7, 1, (1000, 2))
    values[500, 1] = np.nan
    schema = {"value": Field("float64", 2, encoding="raw")}
    tfrex.write(tmp_path / "values", {"value": values}, schema, shards=3)
    assert_statistics_match(tfrex.compute_statistics(tfrex.open(tmp_path / "values*", schema))["value"], values)


def test_estimated_quantiles_have_a_small_rank_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrex.stats.column_statistics._LEVEL_VALUES", 1)
    monkeypatch.setattr("tfrex.codec.decoders.ExampleDecoder.max_rows", 701)
    values = np.random.default_rng(0).standard_cauchy((100_001, 2)).astype(np.float32)
    values[:, 0].sort()
    tfrex.write(tmp_path / "values", {"value": values})
    statistics = tfrex.compute_statistics(tfrex.open(tmp_path / "values"))["value"]
    np.testing.assert_allclose((values < statistics["q01"]).mean(axis=0), 0.01, atol=0.001)
    np.testing.assert_allclose((values < statistics["q99"]).mean(axis=0), 0.99, atol=0.001)


@pytest.mark.parametrize("name", ["words", "observation/image"])
def test_a_named_column_must_be_numeric(robot, name):
    with pytest.raises(tfrex.SchemaError, match="needs real numbers"):
        tfrex.compute_statistics(tfrex.open(robot).steps(), [name])
