import gzip
import pickle
from random import Random

import pytest

import tfrex
from fuzz.targets import frames
from tests.support import COMPRESSORS, ROOT, build_frames, build_header, save_records, serialize_example

PAYLOADS = [serialize_example(n=[n]) for n in range(100)]
SIZE = len(build_frames(PAYLOADS[0]))


def flip_byte(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


def read_skipping_corruption(path, **options):
    gaps = []
    return list(tfrex.read_records(path, on_corrupt=gaps.append, **options)), [gap[1:3] for gap in gaps]


def test_the_error_says_where_and_pickles(tmp_path):
    for shard in range(40):
        save_records(tmp_path / f"d-{shard:05}-of-00040", PAYLOADS)
    bad = tmp_path / "d-00037-of-00040"
    bad.write_bytes(flip_byte(build_frames(*PAYLOADS), 5 * SIZE + 20))
    ds = tfrex.open(tmp_path)
    for iterator, size in [(ds, lambda row: 1), (ds.batches(64), lambda b: len(b["n"])), (ds.arrow_batches(), len)]:
        delivered = 0
        with pytest.raises(tfrex.CorruptRecordError) as caught:
            for item in iterator:
                delivered += size(item)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (delivered, error.path, error.record, error.offset) == (3705, str(bad), 5, 5 * SIZE)
        assert str(error).startswith(f"{bad}, record 5, offset {5 * SIZE}: the checksum of the record's payload")
    given = tfrex.open(tmp_path, {"n": "int64"})
    assert given[3706] == {"n": 6}
    for rows in (3705, [1, 3705, 2]):
        with pytest.raises(tfrex.CorruptRecordError, match="record 5,"):
            given[rows]


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize(
    ("damage", "lost", "gap"),
    [
        (lambda data: flip_byte(data, 50 * SIZE + 14), [50], (50 * SIZE, 51 * SIZE)),
        (lambda data: flip_byte(data, 50 * SIZE + 1), [50], (50 * SIZE, 51 * SIZE)),
        (lambda data: data[: 50 * SIZE] + bytes(range(37)) + data[50 * SIZE :], [], (50 * SIZE, 50 * SIZE + 37)),
        (lambda data: data[: 50 * SIZE + 15] + data[51 * SIZE :], [50], (50 * SIZE, 50 * SIZE + 15)),
        (lambda data: data[:-3], [99], (99 * SIZE, 100 * SIZE - 3)),
    ],
)
def test_skipping_keeps_every_intact_record(tmp_path, compression, damage, lost, gap):
    path = tmp_path / "data"
    path.write_bytes(COMPRESSORS[compression](damage(build_frames(*PAYLOADS))))
    with pytest.raises(tfrex.CorruptRecordError):
        list(tfrex.read(path))
    kept = [n for n in range(100) if n not in lost]
    assert read_skipping_corruption(path) == ([PAYLOADS[n] for n in kept], [gap])
    with pytest.warns(tfrex.DataLossWarning) as warned:
        ds = tfrex.open(path, on_corrupt="skip")
        assert [row["n"] for row in ds] == [ds[i]["n"] for i in range(len(ds))] == kept
    assert len(warned) == 1


def test_an_index_of_headers_does_not_serve_skipping(tmp_path):
    (tmp_path / "data").write_bytes(flip_byte(build_frames(*PAYLOADS), 14))
    assert len(tfrex.open(tmp_path / "data")) == 100
    assert len(tfrex.open(tmp_path / "data", on_corrupt=lambda gap: None)) == 99


@pytest.mark.parametrize("after", [[], [b"last"]])
def test_frames_inside_a_corrupt_payload_are_not_records(tmp_path, after):
    nested = b"x" + build_frames(b"inner")
    (tmp_path / "data").write_bytes(flip_byte(build_frames(nested, *after), 12))
    assert read_skipping_corruption(tmp_path / "data") == (after, [(0, len(nested) + 16)])


@pytest.mark.parametrize("keep", [1, 11, 12, 14, 15, 18])
def test_a_partial_record_is_reported_as_truncation(tmp_path, keep):
    (tmp_path / "data").write_bytes(build_frames(b"abc", b"abc")[: 19 + keep])
    for use in (list, len):
        with pytest.raises(tfrex.CorruptRecordError, match="record 1, offset 19: truncated"):
            use(tfrex.open(tmp_path / "data", message=bytes))


def test_a_truncated_gzip_trailer_is_truncation(tmp_path):
    (tmp_path / "data").write_bytes(gzip.compress(build_frames(b"abc"))[:-2])
    records = tfrex.read_records(tmp_path / "data")
    assert next(records) == b"abc"
    with pytest.raises(tfrex.CorruptRecordError, match="truncated"):
        next(records)


def test_an_inflate_error_loses_only_the_rest_of_its_member(tmp_path):
    first, second = (gzip.compress(build_frames(*part), compresslevel=0) for part in (PAYLOADS[:50], PAYLOADS[50:]))
    (tmp_path / "data").write_bytes(first[:10] + b"\x07" + first[11:] + second)
    assert read_skipping_corruption(tmp_path / "data") == (PAYLOADS[50:], [(0, 0)])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_the_size_limit(tmp_path, compression):
    path = save_records(tmp_path / "data", [b"a", build_frames(b"inner") * 10, b"b"], compression)
    assert len(tfrex.open(path, message=bytes)) == 3
    for use in (list, lambda ds: ds[1], lambda ds: ds[[0, 1]]):
        with pytest.raises(tfrex.CorruptRecordError, match=r"record 1.*max_record_bytes=100"):
            use(tfrex.open(path, message=bytes, max_record_bytes=100))
    assert read_skipping_corruption(path, max_record_bytes=100) == ([b"a", b"b"], [(17, 17 + 226)])


def test_a_length_past_the_end_hides_no_later_record(tmp_path):
    (tmp_path / "data").write_bytes(build_header(1 << 62) + build_frames(b"after"))
    assert read_skipping_corruption(tmp_path / "data") == ([b"after"], [(0, 12)])


@pytest.mark.parametrize("name", ["inflate-read-sizes.bin", "inflate-look-back.bin"])
def test_reading_by_number_agrees_with_reading_in_order_after_an_inflate_error(name):
    frames.check_input((ROOT / "tests/data" / name).read_bytes())


@pytest.mark.parametrize("seed", [*range(12), 36])  # With 36, over 64 KB of the second member pass for the first.
def test_a_truncated_member_hides_no_later_record_from_any_order_of_reads(tmp_path, seed):
    random = Random(seed)
    first, second = ([bytes(random.choices(b"abcd", k=random.randrange(3000))) for _ in range(200)] for _ in range(2))
    cut = gzip.compress(build_frames(*first), random.choice([0, 1, 6]))
    (tmp_path / "data").write_bytes(
        cut[: random.randrange(len(cut) // 2, len(cut))] + gzip.compress(build_frames(*second))
    )
    in_order = list(tfrex.read_records(tmp_path / "data", on_corrupt=lambda gap: None))
    assert in_order == first[: len(in_order) - 200] + second
    dataset = tfrex.open(tmp_path / "data", message=bytes, on_corrupt=lambda gap: None)
    rows = [len(in_order) - 201, len(in_order) - 200, *random.sample(range(len(in_order)), 20)]
    assert [dataset[row] for row in rows] == [in_order[row] for row in rows]
