import pickle
import re
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import tfrex
from tests.support import save_records, serialize_example
from tfrex import Field, Ragged, Schema

EMPTY_INT64 = np.array([], np.int64)


@pytest.fixture
def open_payloads(tmp_path):
    return lambda payloads, *arguments, **options: tfrex.open(
        save_records(tmp_path / "data", payloads), *arguments, **options
    )


def test_inference_rules(open_payloads):
    common = {"one": [1], "pair": [1.0, 2.0], "text": ["é\t\r\n".encode()], "blank": [b""], "unset": None}
    dataset = open_payloads(
        [
            serialize_example(**common, free=[1], rare=[2.0], raw=[b"a"]),
            serialize_example(**common, free=[1, 2], raw=[b"\x1b"]),
        ]
    )
    assert dataset.schema == {
        "one": Field("int64"),
        "pair": Field("float32", (2,)),
        "free": Field("int64", (None,)),
        "rare": Field("float32", optional=True),
        "text": Field("string"),
        "raw": Field("bytes"),
        "blank": Field("bytes"),
        "unset": Field("null", optional=True),
    }


def test_empty_is_not_missing(open_payloads):
    dataset = open_payloads(
        [
            serialize_example(x=[1]),
            serialize_example(x=EMPTY_INT64),
            serialize_example(x=None),
            serialize_example(),
            b"",
        ]
    )
    expected = [[1], [], None, None, None]
    assert [None if row["x"] is None else row["x"].tolist() for row in dataset] == expected
    assert next(dataset.batches(5))["x"].to_list() == dataset.to_arrow()["x"].to_pylist() == expected
    with_default = open_payloads(
        [serialize_example(x=[1]), serialize_example(x=EMPTY_INT64), b""],
        {"x": Field("int64", (None,), default=[7, 8])},
    )
    assert next(with_default.batches(3))["x"].to_list() == [[1], [], [7, 8]]


def test_bytes_stay_exact(open_payloads):
    dataset = open_payloads([serialize_example(x=[b"a", b"b\0\0", b""]), serialize_example(x=[b"a"])])
    assert [row["x"].tolist() for row in dataset] == [[b"a", b"b\0\0", b""], [b"a"]]


def test_inference_covers_the_last_record(open_payloads, tmp_path):
    dataset = open_payloads([serialize_example(x=[1])] * 5000 + [serialize_example(x=[1, 2], y=[3])])
    batches = list(dataset.batches(1000))
    assert all(isinstance(batch["x"], Ragged) and np.ma.isMaskedArray(batch["y"]) for batch in batches)
    assert (batches[-1]["x"].to_list(), batches[-1]["y"].tolist()) == ([[1, 2]], [3])
    assert tfrex.infer_schema(tmp_path / "data", limit=5000) == {"x": Field("int64")}
    assert dataset.to_pandas()["y"].dtype == "Int64"


def test_a_change_of_kind_names_both_records(open_payloads, tmp_path):
    with pytest.raises(tfrex.SchemaError, match=r"record 2, feature 'x': holds float32, but int64 in .*data, record 1"):
        _ = open_payloads(
            [serialize_example(y=[0]), serialize_example(x=[1], y=[1]), serialize_example(x=[1.0], y=[2])]
        ).schema
    assert [row["y"] for row in tfrex.open(tmp_path / "data", columns=["y"])] == [0, 1, 2]


def test_sequences(open_payloads):
    dataset = open_payloads(
        [
            serialize_example({"s": [9]}, {"s": [[1, 2, 3], EMPTY_INT64, [2]]}),
            serialize_example({"s": [8]}, {"s": []}),
            serialize_example(s=[7]),
        ]
    )
    batch = next(dataset.batches(3))
    assert batch["s"].tolist() == [9, 8, 7]
    assert batch["feature_lists/s"].to_list() == [[[1, 2, 3], [], [2]], [], None]
    assert batch["feature_lists/s"].padded(-1)[0].tolist() == [[1, 2, 3], [-1, -1, -1], [2, -1, -1]]
    assert isinstance(dataset[0]["feature_lists/s"], tfrex.Steps)


@pytest.mark.parametrize(
    ("schema", "record", "message"),
    [
        ({"v": Field("float32", (128,))}, 0, "expected 128 values, found 64"),
        ({"v": Field("float32", (None, 5))}, 0, "expected a multiple of 5 values.*found 64"),
        ({"v": Field("int64", (64,))}, 0, "expected int64 values, found float32"),
        ({"Landcover": "int64"}, 0, "did you mean 'landcover'"),
        ({"landcover": "uint8"}, 1, "256 is outside the range of uint8"),
        ({"landcover": "bool"}, 1, "256 is outside the range of bool"),
        ({"b": "string"}, 1, "UTF-8"),
        ({"big": "float16"}, 0, "too large for float16"),
        ({"once": "int64"}, 1, "default or optional=True"),
        ({"s": "int64"}, 0, "sequence=True"),
        ({"s": Field("int64", sequence=True)}, 1, "step 1: expected 1 value, found 2"),
    ],
)
def test_a_record_that_does_not_fit_is_located(open_payloads, tmp_path, schema, record, message):
    common = {"v": [0.0] * 64, "big": [1e9]}
    first = serialize_example(common, {"s": [[1]]}, landcover=[1], b=[b"a"], once=[1])
    second = serialize_example(common, {"s": [[1], [1, 2]]}, landcover=[256], b=[b"\xff"])
    delivered = []
    with pytest.raises(tfrex.SchemaError, match=message) as caught:
        delivered.extend(iter(open_payloads([first, second], schema)))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.record, error.feature) == (str(tmp_path / "data"), record, *schema)
    assert len(delivered) == record


def test_declared_types_shapes_and_defaults(open_payloads):
    schema = {
        "m": Field("uint8", (2, 2)),
        "boxes": Field("float64", (None, 2), key="f"),
        "wide": Field("float32", (2, None), key="f"),
        "n": {"flag": Field("bool", default=True), "id": Field("uint64", optional=True)},
        "names": Field("string", (2,), default="?"),
    }
    complete = serialize_example(
        {"n/flag": [0], "n/id": [-1]}, m=[1, 2, 3, 4], f=[0.5, 1.0, 2.0, 3.0], names=[b"a", b"b"]
    )
    dataset = open_payloads([complete, serialize_example(m=[5, 6, 7, 8], f=[4.0, 5.0], ignored=[1])], schema)
    batch = next(dataset.batches(2))
    assert (batch["m"].dtype, batch["m"].shape, batch["m"].flags.writeable) == (np.uint8, (2, 2, 2), True)
    expected = [
        {"m": [[1, 2], [3, 4]], "boxes": [[0.5, 1], [2, 3]], "wide": [[0.5, 1], [2, 3]], "names": ["a", "b"]},
        {"m": [[5, 6], [7, 8]], "boxes": [[4, 5]], "wide": [[4], [5]], "names": ["?", "?"]},
    ]
    nested = [{"flag": False, "id": 2**64 - 1}, {"flag": True, "id": None}]
    assert [{name: row[name].tolist() for name in expected[0]} for row in dataset] == expected
    assert [row["n"] for row in dataset] == nested
    assert dataset.to_arrow().to_pylist() == [row | {"n": n} for row, n in zip(expected, nested, strict=True)]
    assert dataset.to_arrow().schema.field("boxes").type == pa.large_list(pa.list_(pa.float64(), 2))
    assert Schema.from_json(dataset.schema.to_json()) == schema


def test_overrides_and_columns(open_payloads):
    payloads = [serialize_example({"image/h": [1], "image/w": [2]}, label=[1], text=[b"a"])]
    assert open_payloads(payloads, overrides={"label": "bool"}, columns=["text", "label"])[0] == {
        "text": "a",
        "label": True,
    }
    assert open_payloads(payloads, columns=["image"])[0] == {"image/h": 1, "image/w": 2}
    for options in ({"columns": ["lable"]}, {"overrides": {"lable": "int64"}}):
        with pytest.raises(tfrex.SchemaError, match="did you mean 'label'"):
            open_payloads(payloads, **options)[0]


def test_too_many_keys_point_to_columns(open_payloads, tmp_path):
    with pytest.raises(tfrex.SchemaError, match=r"10,000 distinct keys.*columns="):
        _ = open_payloads([serialize_example({f"k{n}": [n]}) for n in range(10_001)]).schema
    assert tfrex.open(tmp_path / "data", columns=["k5"])[5] == {"k5": 5}


def test_defaults_survive_json():
    schema = Schema({"a": Field("float32", (2,), default=[np.nan, -np.inf]), "b": Field("bytes", default=b"\xff")})
    assert Schema.from_json(schema.to_json()) == schema


def test_schema_json_of_a_later_version_is_refused():
    with pytest.raises(tfrex.SchemaError, match="later release"):
        Schema.from_json('{"tfrex_schema": 99, "fields": {}}')


@pytest.mark.parametrize("resize", [256, (256,), (0, 8), (None, 8), (8, 8, 3)])
def test_resize_must_be_height_and_width(resize):
    with pytest.raises(ValueError, match=rf"resize must be \(height, width\).*found {re.escape(repr(resize))}"):
        Field("uint8", (None, None, 3), encoding="image", resize=resize)


def test_resize_needs_an_image_encoding():
    with pytest.raises(ValueError, match="resize needs encoding=\"image\", found encoding='raw'"):
        Field("uint8", (None, 3), encoding="raw", resize=(8, 8))


def test_ragged_indexing():
    ragged = Ragged(np.arange(5), [0, 2, 2, 5])
    assert (ragged.lengths.tolist(), ragged[[2, 0]].to_list(), ragged[1:].to_list()) == (
        [2, 0, 3],
        [[2, 3, 4], [0, 1]],
        [[], [2, 3, 4]],
    )


def test_ragged_padding():
    ragged = Ragged(np.arange(5), [0, 2, 2, 5])
    assert ragged.padded(9, length=4).tolist() == [[0, 1, 9, 9], [9] * 4, [2, 3, 4, 9]]
    assert ragged.mask().tolist() == [[True, True, False], [False] * 3, [True] * 3]
    with pytest.raises(ValueError, match="more than length=2"):
        ragged.padded(length=2)


@pytest.mark.parametrize(("suffix", "threads"), [("", 1), ("", 5), (".gz", 2)])
def test_threads_keep_the_order(tmp_path, threads, suffix):
    words = [f"word {n % 1500}" for n in range(300_000)]
    tfrex.write(tmp_path / f"data{suffix}", {"n": np.arange(300_000), "word": words}, shards=3)
    dataset = tfrex.open(tmp_path, threads=threads)
    batches = list(dataset.batches(7001))
    assert [len(batch["n"]) for batch in batches] == [7001] * 42 + [5958]
    assert np.concatenate([batch["n"] for batch in batches]).tolist() == list(range(300_000))
    assert (
        np.concatenate([batch["word"] for batch in batches]).tolist() == dataset.to_arrow()["word"].to_pylist() == words
    )
    assert sum(1 for _ in dataset.arrow_batches(7001, drop_remainder=True)) == 42


@pytest.mark.parametrize("batch_size", [1, 7, 64, 1000])
def test_batches_span_many_small_files(tmp_path, batch_size):
    tfrex.write(tmp_path / "d", {"n": np.arange(900), "pad": [bytes(2000)] * 900}, shards=300)
    batches = [batch["n"].tolist() for batch in tfrex.open(tmp_path).batches(batch_size)]
    assert batches == [list(range(start, min(start + batch_size, 900))) for start in range(0, 900, batch_size)]


def test_a_batch_of_large_records_is_read_in_parts(tmp_path):
    rows = [{"n": n, "free": [n] * (n % 3 + 1), "rare": n % 2 or None, "blob": bytes(1 << 20)} for n in range(150)]
    tfrex.write(tmp_path / "data", rows)
    dataset = tfrex.open(tmp_path / "data", columns=["n", "free", "rare"], threads=1)
    expected = [{name: row[name] for name in dataset.schema} for row in rows]
    for source in (dataset, dataset[:]):
        tracemalloc.start()
        batches, peak = list(source.batches(120)), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 64 << 20
        assert [batch["free"].to_list() for batch in batches] == [
            [r["free"] for r in part] for part in (rows[:120], rows[120:])
        ]
        assert [batch.to_pylist() for batch in source.arrow_batches(120)] == [expected[:120], expected[120:]]
