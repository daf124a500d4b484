"""Writing on several threads gives the bytes and the errors of one thread."""

import gzip
import io
import os
import sqlite3
import threading
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import tfrex
from tests.support import build_frames, serialize_example
from tfrex import Field, SchemaError, Steps
from tfrex.codec.feature_encoders import FeatureEncoder
from tfrex.storage.atomic_output import AtomicOutput

TABLE_TYPES = [dict, pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame]
IMAGES = np.random.default_rng(0).integers(0, 256, (200, 32, 32, 3), np.uint8)


def write_bytes(data, **options):
    file = io.BytesIO()
    tfrex.write(file, data, **options)
    return file.getvalue()


@pytest.mark.parametrize("create_table", TABLE_TYPES)
@pytest.mark.parametrize(("row_count", "shard_counts"), [(23, [5, 5, 5, 4, 4]), (3, [1, 1, 1, 0, 0])])
def test_concurrent_shards_hold_consecutive_rows(tmp_path, create_table, row_count, shard_counts):
    table = create_table({"n": list(range(row_count)), "text": [str(n) for n in range(row_count)]})
    result = tfrex.write(tmp_path / "data", table, shards=5, threads=3)
    payloads = (serialize_example(n=[n], text=[b"%d" % n]) for n in range(row_count))
    expected = [build_frames(*(next(payloads) for _ in range(count))) for count in shard_counts]
    assert ([Path(path).read_bytes() for path in result.paths], result.records) == (expected, row_count)


def test_two_shards_are_open_at_once(tmp_path, monkeypatch):
    barrier, finish = threading.Barrier(2, timeout=30), AtomicOutput.finish

    def finish_together(output, stream):
        barrier.wait()
        finish(output, stream)

    monkeypatch.setattr(AtomicOutput, "finish", finish_together)
    assert len(tfrex.write(tmp_path / "data", {"n": np.arange(10)}, shards=2, threads=2).paths) == 2


@pytest.mark.parametrize("create_table", TABLE_TYPES)
def test_concurrent_shards_report_the_first_invalid_row_and_leave_no_file(tmp_path, create_table):
    table = create_table({"n": [1000 if n in (57, 90) else 1 for n in range(100)]})
    with pytest.raises(SchemaError, match="outside the range of int8") as caught:
        tfrex.write(tmp_path / "data", table, {"n": Field("int8")}, shards=8, threads=4)
    assert (caught.value.record, os.listdir(tmp_path)) == (57, [])


@pytest.mark.parametrize(("compression", "decompress"), [("gzip", gzip.decompress), ("zlib", zlib.decompress)])
def test_the_combined_checksum_of_compressed_chunks_is_valid(compression, decompress):
    payloads = [IMAGES.tobytes()] * 6
    outputs = {write_bytes(payloads, compression=compression, threads=threads) for threads in (1, 3)}
    assert list(map(decompress, outputs)) == [build_frames(*payloads)]


def test_a_parallel_cast_equals_a_cast_by_numpy():
    values = np.random.default_rng(0).random((1000, 700))
    assert write_bytes({"x": values}, threads=3) == write_bytes({"x": values.astype(np.float32)}, threads=1)


def test_a_parallel_cast_reports_the_row_of_an_invalid_value():
    values = np.zeros((1000, 700))
    values[[801, 950], 3] = 1e300
    with pytest.raises(SchemaError, match="too large for float32") as caught:
        write_bytes({"x": values}, threads=3)
    assert caught.value.record == 801


def test_a_rejected_batch_determines_no_kind():
    file = io.BytesIO()
    with tfrex.Writer(file) as writer:
        with pytest.raises(SchemaError):
            writer.write_batch({"a": [1], "b": [1e300]})
        writer.write({"a": "text"})
    assert file.getvalue() == build_frames(serialize_example(a=[b"text"]))


def generate_rows_in_one_buffer():
    row = {"camera": {"x": np.empty_like(IMAGES[0])}, "n": [0]}
    for n, image in enumerate(IMAGES):
        row["camera"]["x"][:], row["n"][0] = image, n
        yield row


@pytest.mark.parametrize("encoding", ["image", "zlib"])
@pytest.mark.parametrize(
    ("create_data", "options"),
    [
        (lambda: {"camera/x": IMAGES}, {}),
        (generate_rows_in_one_buffer, {}),
        (lambda: [{"camera/x": Steps(IMAGES[:70])}, {"camera/x": Steps(IMAGES[70:])}], {"sequence": True}),
    ],
    ids=["column", "reused-row", "steps"],
)
def test_values_are_compressed_on_several_threads_to_the_same_bytes(monkeypatch, encoding, create_data, options):
    overrides = {"camera/x": Field("uint8", (32, 32, 3), encoding=encoding, **options)}
    expected = write_bytes(create_data(), overrides=overrides, threads=1)
    encode_values, worker_started, sizes = FeatureEncoder.encode_values, threading.Event(), []

    def encode_after_worker_starts(encoder, items):
        if threading.current_thread() is not threading.main_thread():
            worker_started.set()
        elif sum(sizes) > 60 and not worker_started.wait(10):  # The first task runs before any worker starts.
            raise TimeoutError("no worker has compressed a value")
        sizes.append(len(items))
        return encode_values(encoder, items)

    monkeypatch.setattr(FeatureEncoder, "encode_values", encode_after_worker_starts)
    assert (write_bytes(create_data(), overrides=overrides, threads=3), worker_started.is_set()) == (expected, True)


def test_a_row_that_cannot_be_copied_keeps_its_position():
    overrides = {"x": Field("uint8", (32, 32, 3), encoding="zlib")}
    rows = [{"x": image, "b": memoryview(b"a") if n == 2 else b"b"} for n, image in enumerate(IMAGES[:5])]
    assert write_bytes(rows, overrides=overrides, threads=2) == write_bytes(rows, overrides=overrides, threads=1)


def test_pillow_images_are_compressed_as_their_pixels():
    schema = {"x": Field("uint8", (32, 32, 3), encoding="image")}
    rows = [{"x": Image.fromarray(image)} for image in IMAGES[:3]]
    assert write_bytes(rows, schema=schema, threads=2) == write_bytes({"x": IMAGES[:3]}, schema=schema, threads=1)


@pytest.mark.parametrize("as_rows", [False, True])
def test_parallel_compression_reports_the_row_of_an_invalid_value(as_rows):
    images = [image[1:] if n in (130, 190) else image for n, image in enumerate(IMAGES)]
    data = [{"x": image} for image in images] if as_rows else {"x": images}
    with pytest.raises(SchemaError, match="shape") as caught:
        write_bytes(data, schema={"x": Field("uint8", (32, 32, 3), encoding="image")}, threads=3)
    assert caught.value.record == 130


def test_rows_are_iterated_in_the_calling_thread():
    connection = sqlite3.connect(":memory:")  # It refuses calls from other threads.
    rows = ({"x": IMAGES[connection.execute("select ?", (n,)).fetchone()[0]]} for n in range(200))
    schema = {"x": Field("uint8", (32, 32, 3), encoding="zlib")}
    assert tfrex.write(io.BytesIO(), rows, schema, threads=3).records == 200
    connection.close()


@pytest.mark.parametrize("arrow_type", [pa.null(), pa.int64(), pa.float32(), pa.string(), pa.list_(pa.int64())])
def test_a_null_arrow_scalar_is_omitted(arrow_type):
    rows = [{"n": 1, "missing": pa.scalar(None, arrow_type)}]
    assert write_bytes(rows) == build_frames(serialize_example(n=[1]))
