"""A value is stored as it was given, or refused with the option that settles it."""

import io
import struct
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrex
from tests.support import build_frames, serialize_example
from tfrex import Field, Steps
from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.convert import convert
from tfrex.distributed.spark_types import get_write_fields
from tfrex.writer.record_encoder import RecordEncoder

BOTH_OPTIONS = r'Field\("float64", encoding="raw"\).*Field\("float32"\)'

# Each makes two records, with 0.5 in the first and the given number in the second.
DATA_FACTORIES = {
    "rows": lambda number: [{"x": 0.5}, {"x": number}],
    "list in a row": lambda number: [{"x": [0.5]}, {"x": [number]}],
    "array in a row": lambda number: [{"x": np.array([0.5])}, {"x": np.array([number])}],
    "nested lists": lambda number: [{"x": [[0.5]]}, {"x": [[number]]}],
    "decimal rows": lambda number: [{"x": Decimal("0.5")}, {"x": Decimal(number)}],
    "list column": lambda number: {"x": [0.5, number]},
    "column of lists": lambda number: {"x": [[0.5], [number]]},
    "numpy": lambda number: {"x": np.array([0.5, number])},
    "pandas": lambda number: pd.DataFrame({"x": [0.5, number]}),
    "polars": lambda number: pl.DataFrame({"x": [0.5, number]}),
    "arrow lists": lambda number: pa.table({"x": [[0.5], [number]]}),
    "arrow decimals": lambda number: pa.table({"x": [Decimal("0.5"), Decimal(number)]}),
}
each_form = pytest.mark.parametrize("make_data", DATA_FACTORIES.values(), ids=DATA_FACTORIES)


def write_bytes(data, **options):
    file = io.BytesIO()
    tfrex.write(file, data, **options)
    return file.getvalue()


@each_form
@pytest.mark.parametrize("number", [123456789.0, 1700000030.25, -(2.0**24 + 0.75)])
def test_a_change_of_more_than_half_is_refused(make_data, number):
    with pytest.raises(tfrex.SchemaError, match=f"record 1, feature 'x': .*{BOTH_OPTIONS}"):
        write_bytes(make_data(number))


@each_form
@pytest.mark.parametrize("number", [2.0**24 + 0.5, 2.0**23 + 0.25, 2.0**40])
def test_a_change_of_up_to_half_is_rounded(make_data, number):
    assert write_bytes(make_data(number)) == build_frames(serialize_example(x=[0.5]), serialize_example(x=[number]))


@each_form
def test_a_float32_field_rounds_any_number(make_data):
    stored = write_bytes(make_data(1700000030.25), overrides={"x": "float32"})
    assert stored == build_frames(serialize_example(x=[0.5]), serialize_example(x=[1700000000.0]))


@each_form
def test_a_raw_float64_field_keeps_the_number(make_data):
    stored = write_bytes(make_data(1700000030.25), overrides={"x": Field("float64", (1, 1), encoding="raw")})
    assert stored == build_frames(
        *(serialize_example(x=[struct.pack("<d", number)]) for number in (0.5, 1700000030.25))
    )


@each_form
def test_a_float64_field_without_an_encoding_refuses_any_change(make_data):
    with pytest.raises(tfrex.SchemaError, match=f"record 1, feature 'x': .*{BOTH_OPTIONS}"):
        write_bytes(make_data(1 + 2.0**-30), overrides={"x": "float64"})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("factory_name", ["rows", "numpy"])
def test_no_field_turns_a_number_infinite(factory_name, dtype):
    with pytest.raises(tfrex.SchemaError, match=r"record 1, .*1e\+300 is too large"):
        write_bytes(DATA_FACTORIES[factory_name](1e300), overrides={"x": dtype})


@pytest.mark.parametrize("overrides", [None, {"x": "float64"}])
@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("factory_name", ["rows", "numpy"])
def test_infinity_and_nan_are_values(factory_name, number, overrides):
    assert write_bytes(DATA_FACTORIES[factory_name](number), overrides=overrides) == build_frames(
        serialize_example(x=[0.5]), serialize_example(x=[number])
    )


@pytest.mark.parametrize("number", [123456789.0, -123456789.0])
def test_a_nan_hides_no_change_in_a_long_column(number):
    with pytest.raises(tfrex.SchemaError, match="record 5000"):
        write_bytes({"x": np.append(np.full(5000, np.nan), number)})


def test_steps_follow_the_rounding_rule():
    with pytest.raises(tfrex.SchemaError, match=BOTH_OPTIONS):
        write_bytes([{"x": Steps([0.5, 1700000030.25])}])


@pytest.mark.parametrize(
    "data",
    [
        [{"x": 0.5}, {"x": 2**60 + 1}],
        [{"x": [0.5, 2**60 + 1]}],
        [{"x": Decimal(2**60 + 1)}],
        {"x": [0.5, 2**60 + 1]},
        pa.table({"x": pa.array([Decimal(2**60 + 1), None], pa.decimal128(30, 2))}),
    ],
)
def test_float64_hides_no_change_of_a_large_integer(data):
    with pytest.raises(tfrex.SchemaError, match=BOTH_OPTIONS):
        write_bytes(data)


def test_a_decimal_beyond_float64_is_refused():
    with pytest.raises(tfrex.SchemaError, match="too large"):
        write_bytes([{"x": Decimal("1e400")}])


def test_float_list_rounds_as_tensorflow_does():
    assert list(tfrex.train.FloatList(value=np.array([123456789.0, 1e300])).value) == [123456792.0, np.inf]


def test_fields_inferred_for_spark_follow_the_default_rule():
    def write_steps(number):
        table = pa.table({"x": [[[number]]]})
        parts = []
        slots = FeatureEncoders(None, dict(get_write_fields(table.schema)))
        RecordEncoder(lambda frames, offsets: parts.append(frames.tobytes()), slots, 1).add_table(table)
        return b"".join(parts)

    assert write_steps(0.1) == build_frames(serialize_example({}, {"x": [[0.1]]}))
    with pytest.raises(tfrex.SchemaError, match=BOTH_OPTIONS):
        write_steps(1700000030.25)


@pytest.mark.parametrize("value", [1700000030.25, [[1700000030.25], [0.5, 0.5]]])
def test_write_tfds_follows_the_rounding_rule(tmp_path, value):
    with pytest.raises(tfrex.SchemaError, match=BOTH_OPTIONS):
        tfrex.write_tfds(tmp_path / "times", {"train": [{"x": value}]})


def test_write_tfds_rounds_a_declared_float32(tmp_path):
    tfrex.write_tfds(tmp_path / "times", {"train": [{"x": 1700000030.25}]}, schema={"x": "float32"})
    assert tfrex.open(tmp_path / "times")[0]["x"] == 1700000000.0


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.parquet"])
def test_convert_rounds_and_reports(tmp_path, name):
    (tmp_path / "in.csv").write_text("x\n1700000030.25\n")
    (tmp_path / "in.jsonl").write_text('{"x": 1700000030.25}\n')
    pq.write_table(pa.table({"x": [1700000030.25]}), tmp_path / "in.parquet")
    assert convert(tmp_path / name, tmp_path / "out").rounded == ["x"]
    assert (tmp_path / "out").read_bytes() == build_frames(serialize_example(x=[1700000000.0]))


def test_convert_refuses_parquet_ids_that_are_floats(tmp_path):
    pq.write_table(pa.table({"id": [123456789.0, None]}), tmp_path / "in.parquet")
    with pytest.raises(tfrex.TFRecordError, match=r"column 'id': .*int64"):
        convert(tmp_path / "in.parquet", tmp_path / "out")


@pytest.mark.parametrize(
    "value",
    [
        pa.array([1, None]),
        pa.array([0.5, None]),
        pa.chunked_array([[1], [None]], pa.int64()),
        pa.array([[1, None]]),
        pa.scalar([1, None]),
        pl.Series([1, None]),
        pl.Series([[1, None]]),
        pl.DataFrame({"a": [1, None]}),
        pd.array([1, None], "Int64"),
        pd.DataFrame({"a": pd.array([1, None], "Int64")}),
        pd.Series([0.5, None], dtype="Float64"),
        pd.Series([1, None], dtype="category"),
        pd.Series([[1, None]], dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
        [pa.array([1, None])],
    ],
)
def test_a_null_in_a_list_inside_a_row_is_refused(value):
    with pytest.raises(tfrex.SchemaError, match="a list holds a null"):
        write_bytes([{"x": value}])


@pytest.mark.parametrize("make_list", [pa.array, pl.Series, pd.Series])
def test_a_nan_in_a_list_inside_a_row_is_a_value(make_list):
    assert write_bytes([{"x": make_list([0.5, np.nan])}]) == build_frames(serialize_example(x=[0.5, np.nan]))


@pytest.mark.parametrize(("dtype", "value"), [("Int64", 2**60 + 1), ("boolean", 1), ("Float32", 0.5)])
def test_a_nullable_pandas_array_keeps_its_kind_as_a_column(dtype, value):
    assert write_bytes({"x": pd.array([value, None], dtype)}) == build_frames(
        serialize_example(x=[value]), serialize_example()
    )


@pytest.mark.parametrize(
    "column",
    [
        np.array([0, 2**60], "M8[s]"),
        np.array([0, -(2**60)], "m8[ms]"),
        np.array([0, 2**40], "m8[D]"),
        [np.datetime64(0, "s"), np.datetime64(2**60, "s")],
        pa.array([0, 2**60], pa.timestamp("s")),
        pa.array([0, 2**30], pa.date32()),
    ],
)
def test_a_time_out_of_range_is_refused(column):
    with pytest.raises(tfrex.SchemaError, match=r"record 1, .*outside"):
        write_bytes({"x": column})


@pytest.mark.parametrize(
    "values",
    [
        np.array([1000, 1001], "M8[ns]"),
        np.array([1000, -1], "m8[ns]"),
        np.array([10**6, 10**6 + 1], "m8[ps]"),
        [pd.Timestamp(1000), pd.Timestamp(1001, tz="UTC")],
        [pd.Timedelta(1000), pd.Timedelta(1001)],
        pd.Series([1000, 1001], dtype="M8[ns]"),
        pa.array([1000, 1001], pa.timestamp("ns")),
        pa.array([[1000], [2000, 1001]], pa.list_(pa.duration("ns"))),
    ],
)
def test_a_time_with_nanoseconds_is_refused(values):
    for data in ({"x": values}, [{"x": value} for value in values]):
        with pytest.raises(
            tfrex.SchemaError, match=r"record 1, feature 'x': .*nanoseconds.*to keep them.*to drop them"
        ):
            write_bytes(data)


def test_the_latest_time_in_range_is_stored():
    seconds = (2**63 - 1) // 10**6
    assert write_bytes({"x": np.array([seconds], "M8[s]")}) == build_frames(serialize_example(x=[seconds * 10**6]))


def test_a_duration_in_months_is_refused():
    with pytest.raises(tfrex.SchemaError, match="no fixed length"):
        write_bytes({"x": np.array([1], "m8[M]")})


POLARS_DATA_FACTORIES = [lambda table: table, lambda table: table.lazy(), lambda table: table.to_dict()]


@pytest.mark.parametrize("make_data", POLARS_DATA_FACTORIES)
def test_polars_objects_are_stored_by_value(make_data):
    table = pl.DataFrame([pl.Series("x", [b"a", None], pl.Object), pl.Series("n", [1, 2])])
    assert write_bytes(make_data(table)) == build_frames(serialize_example(x=[b"a"], n=[1]), serialize_example(n=[2]))


@pytest.mark.parametrize("make_data", POLARS_DATA_FACTORIES)
def test_polars_objects_without_a_stored_form_are_refused(make_data):
    with pytest.raises(tfrex.SchemaError, match="a UUID cannot be stored"):
        write_bytes(make_data(pl.DataFrame({"id": [uuid.UUID(int=5)]})))


@pytest.mark.parametrize(("first", "second"), [([0, 1, 2], [2, 0, 1]), (list("cab"), list("bca")), ([2, 0, 1],) * 2])
def test_series_are_paired_as_pandas_pairs_them(first, second):
    x, y = pd.Series([1, 2, 3], first), pd.Series([10, 20, 30], second)
    rows = pd.DataFrame({"x": x, "y": y}).to_dict("records")
    expected = build_frames(*(serialize_example({"in/y": [row["y"]]}, x=[row["x"]]) for row in rows))
    assert write_bytes({"x": x, "in": {"y": y}}) == expected


@pytest.mark.parametrize(
    "others",
    [{"y": pd.Series([1, 2], [1, 2])}, {"y": pd.Series([1, 2], [0, 0])}, {"y": pd.Series([1, 2], [1, 0]), "z": [1, 2]}],
)
def test_series_without_one_pairing_are_refused(others):
    with pytest.raises(tfrex.SchemaError, match=r"feature 'y': the index .*reset_index"):
        write_bytes({"x": pd.Series([1, 2]), **others})


@pytest.mark.parametrize("make_data", [lambda table: table, pa.Table.from_pandas])
def test_an_index_that_differs_from_the_column_of_its_name_is_refused(make_data):
    with pytest.raises(tfrex.SchemaError, match="feature 'id': the index and a column"):
        write_bytes(make_data(pd.DataFrame({"id": [1, 2, 3]}, pd.Index([7, 9, 8], name="id"))))


@pytest.mark.parametrize("make_data", [lambda table: table, pa.Table.from_pandas])
def test_an_index_that_repeats_a_column_is_written_once(make_data):
    table = pd.DataFrame({"id": [7, 9, 8]}).set_index("id", drop=False)
    assert write_bytes(make_data(table)) == build_frames(*(serialize_example(id=[n]) for n in (7, 9, 8)))


def test_a_set_is_refused_as_a_column():
    with pytest.raises(tfrex.SchemaError, match="a set has no order"):
        write_bytes({"name": {"a", "b"}, "n": [1, 2]})


def test_a_null_in_a_data_frame_used_as_a_column_is_refused():
    with pytest.raises(tfrex.SchemaError, match="a list holds a null"):
        write_bytes({"x": pl.DataFrame({"a": [1, None], "b": [1, 2]})})


def test_no_complex_field_turns_a_number_infinite():
    with pytest.raises(tfrex.SchemaError, match="too large"):
        write_bytes([{"x": 1e300j}], schema={"x": Field("complex64", encoding="raw")})


@pytest.mark.parametrize(
    "make_data",
    [
        list,
        lambda records: map(tfrex.train.Example.FromString, records),
        lambda records: tfrex.open(io.BytesIO(build_frames(*records)), message=bytes),
    ],
)
@pytest.mark.parametrize(
    "invalid_record",
    [serialize_example(x=[256]), serialize_example(x=[1, 2]), serialize_example(), serialize_example(x=[1], y=[1])],
)
def test_serialized_records_are_checked_against_the_schema(make_data, invalid_record):
    assert write_bytes(make_data([serialize_example(x=[1])]), schema={"x": "uint8"}) == build_frames(
        serialize_example(x=[1])
    )
    with pytest.raises(tfrex.SchemaError, match="record 1"):
        write_bytes(make_data([serialize_example(x=[1]), invalid_record]), schema={"x": "uint8"})
