"""The same calls go to tfrex and to TensorFlow, which must agree on values, shapes, dtypes and refusals."""

import io
import os
from collections import Counter

import numpy as np
import pytest

import tfrex
from tests.io.random_cases import Case, describe_result
from tests.support import import_optional_dependency

pytestmark = pytest.mark.partner

CASES = int(os.environ.get("TFREX_DIFFERENTIAL_CASES", "500"))
NUMBERS = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
SHAPES = ((), (1,), (0,), (2, 0, 3), (3, 2), (200, 1, 2))


@pytest.fixture(scope="module")
def tf():
    return import_optional_dependency("tensorflow")


def run_with_both_libraries(tf, call):
    results = []
    for library, refusals in ((tfrex, ()), (tf, (tf.errors.InvalidArgumentError,))):
        try:
            results.append(describe_result(call(library)))
        except (ValueError, TypeError, *refusals):
            results.append("refused")
    return results


def draw(dtype, shape):
    random = np.random.default_rng(len(shape))
    if dtype == "string":
        return np.vectorize(random.bytes, "O")(random.integers(4, size=shape)).reshape(shape)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    dtype = getattr(tfrex, dtype).dtype
    if dtype.kind in "iu":
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    return np.asarray(random.normal(size=shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)


@pytest.mark.parametrize(
    ("function", "single"),
    [
        ("parse_example", False),
        ("parse_example", True),
        ("parse_single_example", True),
        ("parse_sequence_example", False),
        ("parse_sequence_example", True),
        ("parse_single_sequence_example", True),
    ],
)
def test_random_specs_and_records(tf, function, single):
    refused = Counter()
    for seed in range(CASES):
        case = Case([seed, len(function)], "sequence" in function, single)

        def call(library, case=case):
            specs = [{name: spec(library) for name, spec in part.items()} for part in (case.context, case.lists)]
            payloads = case.payloads[0] if single else np.array(case.payloads, object)
            return getattr(library.io, function)(payloads, *specs[: 1 + case.sequences])

        ours, theirs = run_with_both_libraries(tf, call)
        assert ours == theirs, f"seed {seed}"
        refused[ours == "refused"] += 1
    assert refused[True] > CASES / 30 and refused[False] > CASES / 2


def test_the_parse_functions_take_tensorflows_own_specs_and_tensors(tf):
    for seed in range(100):
        case = Case(seed, sequences=False, single=False)
        specs = {name: spec(tf) for name, spec in case.context.items()}
        payloads = tf.constant(case.payloads, tf.string)
        ours, theirs = run_with_both_libraries(tf, lambda library, p=payloads, s=specs: library.io.parse_example(p, s))
        assert ours == theirs, f"seed {seed}"


@pytest.mark.parametrize(
    "specs",
    [
        lambda tf: {},
        lambda tf: {"a": tf.int64},
        lambda tf: {"a": tf.io.FixedLenFeature([], tf.int32, 1)},
        lambda tf: {"a": tf.io.VarLenFeature(tf.float64)},
        lambda tf: {"a": tf.io.FixedLenFeature([None], tf.int64, [1])},
        lambda tf: {"a": tf.io.FixedLenFeature([-1], tf.int64, [1])},
        lambda tf: {"a": tf.io.FixedLenFeature(None, tf.int64, 1)},
        lambda tf: {"a": tf.io.FixedLenFeature(2, tf.int64, [1, 2])},
        lambda tf: {"a": tf.io.FixedLenFeature([2], tf.int64, 7)},
        lambda tf: {"a": tf.io.FixedLenFeature([2, 2], np.int64, np.arange(4))},
        lambda tf: {"a": tf.io.FixedLenFeature((), "int64", 1.5)},
        lambda tf: {"a": tf.io.FixedLenFeature((), "int64", "1")},
        lambda tf: {"a": tf.io.FixedLenFeature((), "string", 1)},
        lambda tf: {"a": tf.io.FixedLenFeature((), "string", "")},
        lambda tf: {"a": tf.io.FixedLenSequenceFeature([2], tf.int64, True, [1, 2])},
        lambda tf: {"a": tf.io.VarLenFeature(tf.int64), "b": tf.io.RaggedFeature(tf.int64, "a")},
        lambda tf: {"a": tf.io.RaggedFeature(tf.int64), "b": tf.io.RaggedFeature(tf.int64, "a")},
        lambda tf: {"a": tf.io.RaggedFeature(tf.int64), "b": tf.io.RaggedFeature(tf.string, "a")},
        lambda tf: {"a": tf.io.VarLenFeature(tf.int64), "b": tf.io.SparseFeature("a", "v", tf.string, 3)},
        lambda tf: {"a": tf.io.SparseFeature("", "v", tf.string, 3)},
        lambda tf: {"a": tf.io.SparseFeature(["i", "j"], "v", tf.string, [3])},
        lambda tf: {"a": tf.io.RaggedFeature(tf.int64, "")},
        lambda tf: {"a": tf.io.RaggedFeature(tf.int64, partitions=["k"])},
        lambda tf: {"a": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int16)},
    ],
)
def test_spec_rules(tf, specs):
    ours, theirs = run_with_both_libraries(tf, lambda library: library.io.parse_example([b""], specs(library)))
    assert ours == theirs


@pytest.mark.parametrize("dtype", [*NUMBERS, "string"])
def test_tensors_of_every_dtype(tf, dtype):
    for shape in SHAPES:
        array = draw(dtype, shape)
        tensor = tf.constant(array, getattr(tf, dtype))
        serialized = tf.io.serialize_tensor(tensor).numpy()
        assert tfrex.io.serialize_tensor(array).numpy() == serialized
        assert describe_result(tfrex.io.parse_tensor(serialized, getattr(tfrex, dtype))) == describe_result(tensor)


@pytest.mark.parametrize("dtype", [*NUMBERS, "string"])
def test_typed_fields_of_a_tensor(tf, dtype):
    for count in (0, 1, 3, 4, 6):
        proto = tf.make_tensor_proto(np.zeros(0), getattr(tf, dtype), [0]) if dtype != "string" else None
        proto = proto or tf.make_tensor_proto([], tf.string)
        for value in draw(dtype, (count,)):
            proto.MergeFrom(tf.make_tensor_proto(value, getattr(tf, dtype)))
        proto.ClearField("tensor_content")
        proto.tensor_shape.CopyFrom(tf.TensorShape([2, 2]).as_proto())
        data = proto.SerializeToString()
        ours, theirs = run_with_both_libraries(
            tf, lambda library, data=data: library.io.parse_tensor(data, getattr(library, dtype))
        )
        assert ours == theirs != "refused"


@pytest.mark.parametrize(
    "value",
    [
        *(7, 2**31, -(2**31), 1.5, True, 1j, "é", b"a\0", [], [[], []], [1, 2.5], [[1, 2], [3, 2**40]], (True, False)),
        *(["a", b"b"], [[1], [2, 3]], [1, "a"], None, range(3), np.float64(1), np.int8(1), [np.zeros(2), np.ones(2)]),
        *([np.int64(1)], [np.ones(2, "u1")], [np.float16(1)], [np.complex64(1)], [1e300]),
        *(np.arange(6).reshape(2, 3).T, np.array(["a", "é"]), np.arange(9)[::2], np.str_("a")),
    ],
    ids=repr,
)
def test_python_values_take_tensorflows_dtypes(tf, value):
    try:
        expected = tf.io.serialize_tensor(value).numpy()
    except (ValueError, TypeError):
        with pytest.raises((ValueError, TypeError)):
            tfrex.io.serialize_tensor(value)
    else:
        assert tfrex.io.serialize_tensor(value) == expected


@pytest.mark.parametrize("dtype", [name for name in NUMBERS if name not in ("uint32", "uint64")])
def test_decode_raw(tf, dtype):
    first, second = (draw(dtype, shape).tobytes() for shape in ((4,), (2, 2)))
    inputs = [first, b"", [first, second], [[first], [second]], [first, b""], first + b"\1", np.array([], object)]
    options = [{}, {"little_endian": False}]
    if dtype in ("uint8", "int16", "int64", "float32"):
        options += [{"fixed_length": 8}, {"fixed_length": 64}, {"fixed_length": 7}]
    for value in inputs:
        for selected in options:
            ours, theirs = run_with_both_libraries(
                tf, lambda lib, v=value, c=selected: lib.io.decode_raw(v, getattr(lib, dtype), **c)
            )
            assert ours == theirs, (value, selected)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression_type": "GZIP"}, {"compression_type": 1}, {"compression_type": "GZIP", "compression_level": 6}],
)
def test_tensorflow_reads_what_the_writer_wrote(tf, tmp_path, options):
    records, path = [b"", b"abc" * 100_000, *[b"x"] * 50_000], str(tmp_path / "data")
    with tfrex.io.TFRecordWriter(path, tf.io.TFRecordOptions(**options)) as writer:
        for number, record in enumerate(records):
            writer.write(record)
            if number == 1:
                writer.flush()
    compression = tf.io.TFRecordOptions.get_compression_type_string(options.get("compression_type"))
    assert next(iter(tf.data.TFRecordDataset(path, compression).batch(10**6))).numpy().tolist() == records


def test_zlib_settings_without_a_compression_type_write_the_same_file_as_tensorflow(tf, tmp_path):
    for library in (tf, tfrex):
        options = library.io.TFRecordOptions(compression_level=9, window_bits=12, mem_level=4)
        with library.io.TFRecordWriter(str(tmp_path / library.__name__), options) as writer:
            writer.write(b"abc" * 100)
    assert (tmp_path / "tfrex").read_bytes() == (tmp_path / "tensorflow").read_bytes()


def test_tensorflows_specs_are_a_schema(tf):
    specs = {
        "a": tf.io.FixedLenFeature(tf.TensorShape([2]), tf.int64, tf.constant([5, 6], tf.int64)),
        "b": tf.io.VarLenFeature(tf.string),
        "c": tf.io.RaggedFeature(tf.float32, "stored", [tf.io.RaggedFeature.UniformRowLength(2)]),
    }
    tfrex.write(stream := io.BytesIO(), [{"b": [b"\xff"], "c": [[1, 2]]}, {"a": [1, 2]}], schema=specs)
    expected = tf.io.parse_example(list(tfrex.read_records(io.BytesIO(stream.getvalue()))), specs)
    batch = next(tfrex.open(io.BytesIO(stream.getvalue()), schema=specs).batches(2))
    assert batch["a"].tolist() == expected["a"].numpy().tolist() == [[5, 6], [1, 2]]
    assert batch["b"].to_list() == tf.RaggedTensor.from_sparse(expected["b"]).to_list() == [[b"\xff"], []]
    assert batch["c"].to_list() == expected["c"].to_list() == [[[1, 2]], []]
