"""Finding a folder, choosing a split, and metadata that does not match the shards."""

import pickle

import fsspec
import pytest

import tfrex
from tests.support import save_records, serialize_example
from tests.tfds.by_hand import edit_split, make_directory
from tfrex.tfds import find_dataset_directory

SPLITS = {"train": [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]], "test": [[100, 101]]}


@pytest.fixture
def directory(tmp_path):
    return make_directory(tmp_path / "data" / "1.0.0", SPLITS)


def numbers(source, **options):
    ds = tfrex.open(source, **options)
    found = [row["n"] for row in ds]
    assert [row["n"] for row in pickle.loads(pickle.dumps(ds))[list(range(len(ds)))]] == found
    assert [int(row["n"][0]) for row in tfrex.read(source, **options)] == found
    assert list(tfrex.read_records(source, **options)) == [serialize_example(n=[n]) for n in found]
    return found


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("test", [100, 101]),
        ("all", [*range(10), 100, 101]),
        ("train[3:8]", [3, 4, 5, 6, 7]),
        ("train[:25%]", [0, 1]),
        ("train[-2:] + test[:1]", [8, 9, 100]),
        ("train[1shard]", [4, 5, 6]),
        ("train[4:4]", []),
        ("train[6:2]", []),
    ],
)
def test_splits(directory, split, expected):
    assert numbers(directory, split=split) == expected


@pytest.mark.parametrize("read", [tfrex.open, tfrex.read, tfrex.read_records, tfrex.infer_schema])
def test_several_splits_are_never_mixed_unasked(directory, read):
    for source in (
        directory,
        directory.parent,
        directory.parent.parent,
        [directory],
        iter([directory]),
        directory / "features.json",
    ):
        with pytest.raises(tfrex.SourceError, match="'train', 'test'; choose with split="):
            read(source)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("val", "no split 'val'; it has 'train', 'test'"),
        ("train[:11]", "past the split's 10 records"),
        ("train[5shard]", "in 3 shards"),
        *(
            (text, "write it as")
            for text in ["train[", "train[3]", "train[1:2:3]", "train[1%:2shard]", "train[a:]", ""]
        ),
    ],
)
def test_bad_splits(directory, split, message):
    with pytest.raises((ValueError, tfrex.SourceError), match=message):
        tfrex.open(directory, split=split)


def test_the_latest_version_stands_for_its_parent(tmp_path):
    make_directory(tmp_path / "1.9.0", {"train": [[9]]})
    make_directory(tmp_path / "1.10.0", {"train": [[10]]})
    assert numbers(tmp_path) == [10]


def test_several_datasets_are_listed(tmp_path):
    first = make_directory(tmp_path / "small" / "1.0.0", SPLITS)
    save_records(other := tmp_path / "plain.tfrecord", [serialize_example(n=[1])])
    with pytest.raises(tfrex.SourceError, match="open it alone"):
        tfrex.open([first, other])
    other.unlink()
    make_directory(tmp_path / "large" / "1.0.0", SPLITS)
    with pytest.raises(tfrex.SourceError, match=r"several datasets.*large.*small"):
        tfrex.open(tmp_path, split="train")


def test_other_directories_are_not_tfds(tmp_path):
    save_records(tmp_path / "part-0", [serialize_example(n=[1])])
    (tmp_path / "dataset_info.json").write_text('{"splits": {"train": {"num_examples": 1}}}')
    assert find_dataset_directory(tmp_path) is None
    assert numbers(tmp_path) == [1]
    with pytest.raises(ValueError, match="needs a TFDS directory"):
        tfrex.open(tmp_path, split="train")


def test_a_missing_shard(directory):
    (directory / "data-train.tfrecord-00001-of-00003").unlink()
    with pytest.raises(tfrex.SourceError, match=r"1 of 3 shards missing.*00001-of-00003; pass partial=True"):
        tfrex.open(directory, split="train")
    assert numbers(directory, split="train", partial=True) == [0, 1, 2, 3, 7, 8, 9]
    assert numbers(directory, split="train[2:8]", partial=True) == [2, 3, 7]
    assert numbers(directory, split="train[:3]") == [0, 1, 2]
    assert find_dataset_directory(directory).splits["train"].counts == [4, 3, 3]


@pytest.mark.parametrize("count", ["0", "2", "4"])
@pytest.mark.parametrize("split", ["train", "train[1:]"])
def test_wrong_counts_are_caught(directory, count, split):
    edit_split(directory, shardLengths=["4", count, "3"])
    for use in (list, lambda ds: list(tfrex.Loader(ds, 2))):
        with pytest.raises(tfrex.TFRecordError, match=f"00001-of-00003 holds 3 records, but .* says {count}"):
            use(tfrex.open(directory, split=split))


@pytest.mark.parametrize("changes", [{"shardLengths": ["0"] * 3}, {"shardLengths": [], "numShards": "3"}])
def test_absent_counts_are_taken_from_the_shards(directory, changes):
    edit_split(directory, **changes)
    assert numbers(directory, split="train[50%:]") == [5, 6, 7, 8, 9]


def test_the_length_needs_no_reading(directory):
    for shard in directory.glob("*.tfrecord-*"):
        shard.write_bytes(b"not read")
    assert len(tfrex.open(directory, split="train[10%:]")) == 9


def test_slices_stay_disjoint_when_corruption_is_skipped(directory):
    shard = directory / "data-train.tfrecord-00001-of-00003"
    data = bytearray(shard.read_bytes())
    data[14] ^= 1
    shard.write_bytes(data)
    parts = [numbers(directory, split=split, on_corrupt=print) for split in ("train[:5]", "train[5:]")]
    assert parts[0] + parts[1] == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_templates(directory):
    (directory / "test").mkdir()
    for index in range(3):
        (directory / f"data-train.tfrecord-{index:05}-of-00003").rename(directory / "test" / f"train.{index:05}")
    edit_split(directory, filepathTemplate="test/{SPLIT}.{SHARD_INDEX}")
    assert numbers(directory, split="train") == list(range(10))
    edit_split(directory, filepathTemplate="../{SPLIT}.{SHARD_INDEX}")
    with pytest.raises(tfrex.TFRecordError, match="outside the directory"):
        tfrex.open(directory, split="train")


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
def test_metadata_as_people_save_it(directory, name):
    text = (directory / name).read_text()
    (directory / name).write_text(text, encoding="utf-8-sig")
    assert numbers(directory, split="test") == [100, 101]
    for corrupted in (text[:-9], "[]", "null", "{}", "[" * 100_000):
        (directory / name).write_text(corrupted)
        with pytest.raises(tfrex.TFRecordError, match=f"{name} is not as TFDS writes it"):
            tfrex.open(directory, split="test")


def test_other_file_formats(tmp_path):
    with pytest.raises(tfrex.TFRecordError, match="stored as 'array_record'"):
        tfrex.open(make_directory(tmp_path, SPLITS, fileFormat="array_record"), split="test")
    make_directory(tmp_path, SPLITS, fileFormat="array_record", alternativeFileFormats=["tfrecord"])
    assert numbers(tmp_path, split="test") == [100, 101]


def test_without_features_the_schema_is_inferred(directory):
    (directory / "features.json").unlink()
    assert numbers(directory, split="train[8:]") == [8, 9]


def test_a_remote_directory(directory, tmp_path):
    url = f"memory://{tmp_path.name}/data"
    tfrex.write_tfds(f"{url}/1.0.0", {"a": tfrex.open(directory, split="train"), "b": [{"n": 7}]}, shards=2)
    assert numbers(url, split="a[4:7]+b") == [4, 5, 6, 7]
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)
