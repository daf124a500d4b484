import io
import math
import statistics
from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrex
from tests.support import build_frames, list_corpus_files, run_python, save_records, serialize_example
from tests.viewer.samples import picture
from tfrex.tools import stats

INTEGERS = st.one_of(st.integers(-3, 50), st.integers(-(2**63), 2**63 - 1), st.integers(2**62, 2**62 + 100))


def compute_stats(*payloads, **options):
    return stats(io.BytesIO(build_frames(*payloads)), **options)


def assert_summary_matches(summary, values):
    finite = [value for value in values if math.isfinite(value)]
    nans = sum(map(math.isnan, values))
    assert (summary.count, summary.nan, summary.infinite) == (len(finite), nans, len(values) - len(finite) - nans)
    assert (summary.min, summary.max) == (min(finite, default=None), max(finite, default=None))
    assert summary.zeros == finite.count(0)
    if finite:
        if isinstance(finite[0], int):
            assert summary.mean == float(Fraction(sum(finite), len(finite)))
        else:
            assert summary.mean == pytest.approx(statistics.fmean(finite), abs=1e-12 * max(map(abs, finite)))
        assert summary.std == pytest.approx(statistics.pstdev(finite), rel=1e-9, abs=0)
        edges, counts = summary.histogram.edges, summary.histogram.counts
        ordered = np.sort(np.array(finite, object))
        assert counts == np.diff(np.searchsorted(ordered, np.array(edges, object))).tolist()
        assert sum(counts) == len(finite) and counts[0] and counts[-1] and len(counts) <= 40


@given(st.one_of([st.lists(st.lists(kind, min_size=1), min_size=1) for kind in (INTEGERS, st.floats(width=32))]))
def test_numbers_and_lengths(rows):
    # The first file is a block of its own, so totals are merged too.
    files = [io.BytesIO(build_frames(serialize_example(x=row))) for row in rows]
    feature = stats(files).features["x"]
    assert_summary_matches(feature.values.numbers, [value for row in rows for value in row])
    assert_summary_matches(feature.lengths, [len(row) for row in rows])


@pytest.mark.parametrize("threads", [1, 3])
def test_many_blocks_whose_range_keeps_growing(tmp_path, threads):
    rng = np.random.default_rng(0)
    scale = 2.0 ** np.linspace(-20, 30, 3000)[:, None]
    columns = {
        "floats": (rng.normal(size=(3000, 8)) * scale).astype(np.float32),
        "ids": 2**62 + (rng.normal(size=(3000, 8)) * scale).astype(np.int64),
        "filler": [bytes(3000)] * 3000,
    }
    columns["floats"][::7, 3] = np.nan
    tfrex.write(tmp_path / "data", columns)
    actual = stats(tmp_path / "data", threads=threads)
    for name in ("floats", "ids"):
        assert_summary_matches(actual.features[name].values.numbers, columns[name].ravel().tolist())
    assert actual == stats(tmp_path / "data", threads=2)


def test_small_integers_get_a_bin_each():
    histogram = compute_stats(serialize_example(x=[3, 5, 5, 6])).features["x"].values.numbers.histogram
    assert (histogram.edges, histogram.counts) == ([3, 4, 5, 6, 7], [1, 0, 2, 1])


def test_missing_is_not_empty():
    actual = compute_stats(
        serialize_example(x=[300, 1]),
        serialize_example(x=None, never=None),
        serialize_example(),
        serialize_example(x=np.empty(0, np.int64)),
    )
    x, never = actual.features["x"], actual.features["never"]
    assert (actual.records, x.present, x.missing, x.lengths.zeros, x.nbytes) == (4, 2, 2, 1, 3)
    assert (never.missing, never.values) == (4, None)


def test_a_key_of_changing_kind_gives_each_kind():
    feature = compute_stats(
        serialize_example(x=[b"a"]), serialize_example(x=[1, 2]), serialize_example(x=[0.5]), serialize_example(x=[9])
    ).features["x"]
    assert [(values.dtype, values.lists, values.count) for values in feature.kinds] == [
        ("int64", 2, 3),
        ("string", 1, 1),
        ("float32", 1, 1),
    ]
    assert [values.top[0].value for values in feature.kinds] == [1, "a", 0.5]


def test_feature_lists():
    actual = compute_stats(
        serialize_example(x=[1], lists={"x": [[1.0, 2.0], None, [3.0]]}), serialize_example(lists={"x": []})
    )
    feature = actual.features["feature_lists/x"]
    assert_summary_matches(feature.steps, [3, 0])
    assert_summary_matches(feature.lengths, [2, 1])
    assert_summary_matches(feature.values.numbers, [1.0, 2.0, 3.0])
    assert (actual.features["x"].missing, actual.features["x"].steps) == (1, None)


@given(
    st.one_of(
        st.lists(st.one_of(INTEGERS, st.sampled_from([-32769, -32768, 262143, 262144])), min_size=1),
        st.lists(st.sampled_from([b"", b"\0", b"\0\0", b"abcdefgh", b"abcdefghi", b"x" * 256]), min_size=1),
    ),
    st.booleans(),
)
def test_few_values_are_counted_exactly(values, as_one_list):
    rows = [values] if as_one_list else [[value] for value in values]
    actual = compute_stats(*(serialize_example(x=row) for row in rows), top=1000).features["x"].values
    counts = {top.value.encode() if actual.dtype == "string" else top.value: top.count for top in actual.top}
    assert counts == Counter(values) and actual.distinct == len(counts) and all(top.exact for top in actual.top)
    assert list(counts.values()) == sorted(counts.values(), reverse=True)


def test_floats_are_counted_only_as_scalars():
    actual = compute_stats(*(serialize_example(x=[x], y=[x, x]) for x in (0.0, -0.0, -1.5, math.nan))).features
    assert [(top.value, top.count) for top in actual["x"].values.top] == [(0.0, 2), (-1.5, 1)]
    assert (actual["y"].values.top, actual["y"].values.distinct) == ([], None)


@pytest.mark.parametrize("convert", [int, lambda number: f"value number {number}"])
def test_frequent_values_are_found_even_if_they_occur_late(tmp_path, convert):
    numbers = np.arange(100_000)
    numbers[::50] = -1
    numbers[70_001::10] = -2
    tfrex.write(tmp_path / "data", {"x": list(map(convert, numbers.tolist()))})
    values = stats(tmp_path / "data").features["x"].values
    assert values.distinct is None
    assert [(top.value, top.count, top.exact) for top in values.top] == [
        (convert(-2), 3000, False),
        (convert(-1), 2000, True),
    ]


def test_a_vocabulary_is_counted_exactly(tmp_path):
    tokens = np.random.default_rng(0).zipf(1.1, (500, 400)) % 200_000
    tfrex.write(tmp_path / "data", {"tokens": tokens})
    values, expected = stats(tmp_path / "data").features["tokens"].values, Counter(tokens.ravel().tolist())
    assert values.distinct == len(expected) > 20_000
    assert [(top.value, top.count) for top in values.top] == expected.most_common(10)


def test_content_and_long_values():
    rows = [serialize_example(image=[picture(size=(300, 300))], text=[b"a"], late=[b"a"], empty=[b""])] * 30
    actual = compute_stats(*rows, serialize_example(late=[b"\xff"], text=[b"x" * 257])).features
    assert {name: (f.values.dtype, f.values.content, f.values.distinct) for name, f in actual.items()} == {
        "empty": ("bytes", ["empty"], 1),
        "image": ("bytes", ["PNG image"], None),
        "late": ("bytes", ["text", "binary"], 2),
        "text": ("string", ["text"], None),
    }
    assert_summary_matches(actual["text"].values.sizes, [1] * 30 + [257])


def test_other_payloads_among_examples():
    message = bytes.fromhex("0801 1d0000803f")
    actual = compute_stats(
        message, *(serialize_example(x=[i]) for i in range(9)), message, b"\x08\x02", serialize_example(y=[1])
    )
    assert (actual.records, actual.other_payloads.count, actual.features["x"].missing) == (13, 3, 1)
    assert_summary_matches(actual.features["x"].values.numbers, list(range(9)))
    assert [(f.number, f.type, f.present) for f in actual.wire_fields] == [(1, "integer", 3), (3, "32-bit number", 2)]


def test_columns_and_limit():
    rows = [serialize_example({"a/b": [i], "a/c": [1], "ab": [1], "label": [1]}) for i in range(5)]
    actual = compute_stats(*rows, columns=["a"], limit=3)
    assert (actual.records, list(actual.features), actual.features["a/b"].values.numbers.max) == (3, ["a/b", "a/c"], 2)
    with pytest.raises(tfrex.SchemaError, match="did you mean 'label'"):
        compute_stats(*rows, columns=["lable"])


def test_keys_past_the_limit_are_reported_and_can_be_named(tmp_path):
    tfrex.write(tmp_path / "data", ({f"key{i}": i} for i in range(10_050)))
    actual = stats(tmp_path / "data")
    assert (len(actual.features), actual.more_features) == (10_000, True)
    assert stats(tmp_path / "data", columns="key10049").features["key10049"].values.numbers.max == 10_049


def test_a_known_key_is_counted_behind_any_number_of_new_ones(tmp_path):
    tfrex.write(tmp_path / "a", [{"z": 1}])
    tfrex.write(tmp_path / "b", [{**{f"key{i}": i for i in range(10_050)}, "z": 2}])
    assert_summary_matches(stats(tmp_path).features["z"].values.numbers, [1, 2])


def test_wide_data_is_counted_up_to_the_corruption(tmp_path):
    tfrex.write(tmp_path / "data", {f"key{i}": np.arange(300) for i in range(1000)})
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-1])
    with pytest.raises(tfrex.CorruptRecordError, match="record 299"):
        stats(tmp_path / "data")
    actual = stats(tmp_path / "data", on_corrupt=lambda gap: None)
    assert_summary_matches(actual.features["key999"].values.numbers, list(range(299)))


def test_corruption_is_an_error_unless_skipped(tmp_path):
    path = save_records(tmp_path / "data", [serialize_example(x=[i]) for i in range(3)])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tfrex.CorruptRecordError, match="record 2"):
        stats(path)
    gaps = []
    assert (stats(path, on_corrupt=gaps.append).records, len(gaps)) == (2, 1)


def test_memory_is_bounded_for_unique_values(tmp_path):
    code = """if True:
        import resource, sys, tfrex
        for files in (sys.argv[1:4], sys.argv[1:]):
            assert tfrex.tools.stats(files, threads=1).records == 100_000 * len(files)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    for number in range(30):
        tfrex.write(tmp_path / f"{number}", {"id": np.arange(100_000) + 100_000 * number})
    few, many = map(int, run_python(code, *tmp_path.iterdir()).split())
    assert many < 1.25 * few


@pytest.mark.parametrize("entry", [e for e in list_corpus_files() if e["records"]], ids=lambda entry: entry["file"])
def test_real_files_against_protobuf(entry):
    actual = stats(entry["location"], top=1)
    payloads = list(tfrex.read_records(entry["location"]))
    assert (actual.records, actual.nbytes) == (entry["records"], sum(map(len, payloads)))
    if entry["message"] == "other":
        assert (actual.other_payloads.count, actual.features) == (entry["records"], {})
        assert actual.wire_fields or actual.other_payloads.dtype == "string"
        return
    expected = defaultdict(list)
    for message in map(tfrex.train.SequenceExample.FromString, payloads):
        steps = [(name, step) for name, steps in message.feature_lists.feature_list.items() for step in steps.feature]
        for name, feature in [*message.context.feature.items(), *steps]:
            expected[name] += getattr(feature, feature.WhichOneof("kind") or "int64_list").value
    assert actual.features.keys() == expected.keys() and actual.other_payloads is None
    for name, values in expected.items():
        if values:
            got = actual.features[name].values
            figures = list(map(len, values)) if got.sizes else values
            summary = got.sizes or got.numbers
            assert (summary.count, summary.min, summary.max) == (len(figures), min(figures), max(figures))
            assert summary.mean == pytest.approx(statistics.fmean(figures))
            assert got.distinct is None or got.distinct == len(set(values))
            assert got.distinct is None or got.top[0].count == Counter(values).most_common(1)[0][1]
