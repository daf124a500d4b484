"""Every feature of the real TFDS, read by tfrex, and written back for TFDS to read."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfrex
from tests.support import import_optional_dependency, serialize_example
from tests.tfds.by_hand import PACKAGE, make_directory
from tests.tfds.reference import image_file, load_tfds, plain, prepare, read_with_tfds
from tfrex import Field

pytestmark = pytest.mark.partner


def readable_features(f):
    def tensor(shape, dtype=np.int32, **options):
        return f.Tensor(shape=shape, dtype=dtype, **options)

    frame = f.Image(shape=(4, 5, 3), encoding_format="png", doc="A camera.")
    return f.FeaturesDict(
        {
            "bool": np.bool_,
            "int8": f.Scalar(dtype=np.int8, doc=f.Documentation(desc="Small.", value_range="[-3, 3]")),
            "uint64": np.uint64,
            "float16": tensor((2,), np.float16),
            "float64": tensor((2, 2), np.float64),
            "text": f.Text(),
            "strings": tensor((2,), np.str_),
            "free_first": tensor((None, 2)),
            "free_last": tensor((2, None)),
            "raw": tensor((2,), np.float64, encoding="bytes"),
            "raw_bool": tensor((None,), np.bool_, encoding="bytes"),
            "zlib": tensor((2, None), np.uint16, encoding="zlib"),
            "dynamic": tensor((None, None), encoding="zlib"),
            "dynamic_empty": tensor((None, None), encoding="bytes"),
            "image": f.Image(),
            "grey": f.Image(shape=(4, 5, 1)),
            "converted": f.Image(shape=(4, 5, 3), encoding_format="jpeg"),
            "deep": f.Image(shape=(4, 5, 3), dtype=np.uint16),
            "depth": f.Image(shape=(4, 5, 1), dtype=np.float32),
            "segments": f.LabeledImage(shape=(4, 5, 1), labels=["sky", "road"]),
            "video": f.Video(shape=(None, 4, 5, 3)),
            "audio": f.Audio(sample_rate=8000),
            "a": f.FeaturesDict(
                {"l/x": f.ClassLabel(names=["cat", "dog", "é"]), "n": f.ClassLabel(num_classes=4)}, doc="D"
            ),
            "objects": f.Sequence({"box": f.BBoxFeature(), "kind": f.ClassLabel(names=["car", "bus"])}),
            "pair": f.Translation(["de", "en"]),
            "many": f.TranslationVariableLanguages(["de", "en"]),
            "three": f.Sequence(tensor((2,)), length=3),
            "two_free": f.Sequence(tensor((None,)), length=2),
            "ragged": f.Sequence(f.Sequence(tensor((2,)))),
            "deeper": f.Sequence(f.Sequence(f.Sequence(f.Text()))),
            "ragged_raw": f.Sequence(f.Sequence(tensor((2,), encoding="bytes"))),
            "clips": f.Sequence(f.Video(shape=(None, 4, 5, 3))),
            "steps": f.Dataset(
                {
                    "frame": frame,
                    "any_size": f.Image(),
                    "cloud": tensor((None, None), np.float32, encoding="bytes"),
                    "tags": f.Sequence(np.int64),
                    "reward": np.float32,
                }
            ),
        }
    )


def readable_row(n):
    rng = np.random.default_rng(n)

    def numbers(*shape, dtype=np.int32):
        return rng.integers(0, 250, shape).astype(dtype)

    def pixels(*shape):
        return numbers(*(shape or (4, 5, 3)), dtype=np.uint8)

    box = load_tfds().features.BBox
    return {
        "bool": n % 2 == 0,
        "int8": n - 3,
        "uint64": 2**64 - 1 - n,
        "float16": numbers(2, dtype=np.float16) / 8,
        "float64": rng.random((2, 2)),
        "text": "ü" * n,
        "strings": ["a", "b" * n],
        "free_first": numbers(n, 2),
        "free_last": numbers(2, n + 1),
        "raw": rng.random(2),
        "raw_bool": numbers(n + 1) > 99,
        "zlib": numbers(2, n + 1, dtype=np.uint16),
        "dynamic": numbers(n + 1, 5 - n),
        "dynamic_empty": numbers(n, 3),
        "image": pixels(n + 1, 3, 3),
        "grey": pixels(4, 5, 1),
        "converted": io.BytesIO(image_file(pixels(4, 5), "PNG")),
        "deep": numbers(4, 5, 3, dtype=np.uint16) * 251,
        "depth": rng.random((4, 5, 1), np.float32),
        "segments": pixels(4, 5, 1) % 2,
        "video": [pixels() for _ in range(n + 1)],
        "audio": numbers(3 * n + 1, dtype=np.int64),
        "a": {"l/x": n % 3, "n": n - 1},
        "objects": [{"box": box(0.0, 0.25, 0.5, 1 - k / 8), "kind": k % 2} for k in range(n)],
        "pair": {"de": f"Hund {n}", "en": "dog"},
        "many": {"de": ["eins", "ein"][: n + 1], "en": "one"},
        "three": numbers(3, 2),
        "two_free": numbers(2, n + 1),
        "ragged": [numbers(k, 2) for k in (2, 0, 1)[:n]],
        "deeper": [[], [[]], [["a"], ["b", "c"]]][:n],
        "ragged_raw": [numbers(k + 1, 2) for k in range(n + 1)],
        "clips": [[pixels() for _ in range(k + 1)] for k in range(n + 1)],
        "steps": [
            {
                "frame": pixels(),
                "any_size": pixels(k + 1, 2, 3),
                "cloud": numbers(k + 1, 2, dtype=np.float32),
                "tags": list(range(k)),
                "reward": k / 2,
            }
            for k in range(n + 1)
        ],
    }


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """A folder with every feature that TFDS can read back, and what it reads."""
    features = readable_features(load_tfds().features)
    directory = prepare(tmp_path_factory.mktemp("zoo"), features, {"train": [readable_row(n) for n in range(4)]})
    return Path(directory), read_with_tfds(directory)


def test_rows_match(zoo):
    directory, expected = zoo
    ds = tfrex.open(directory)
    assert plain(list(ds)) == expected
    assert plain(pickle.loads(pickle.dumps(ds))[[3, 0]]) == [expected[3], expected[0]]
    assert plain(ds[1]) == expected[1]


def test_dtypes_and_names_match(zoo):
    ds = tfrex.open(zoo[0])
    row = ds[2]
    for name, info in load_tfds().builder_from_directory(zoo[0]).info.features.get_tensor_info().items():
        if hasattr(row[name], "dtype"):
            assert row[name].dtype == info.np_dtype, name
    assert (row["text"], row["pair"]["de"], row["strings"][1]) == ("üü", "Hund 2", b"bb")
    assert ds.schema["a"]["l/x"].labels == ("cat", "dog", "é")
    assert ds.schema["a"]["n"].labels is None
    assert ds.schema["objects"]["kind"].labels == ("car", "bus")
    assert ds.schema["segments"].labels == ("sky", "road")


def test_batches_and_arrow_match(zoo):
    directory, expected = zoo
    ds = tfrex.open(directory)
    (batch,), table = ds.batches(4), ds.to_arrow()
    table.validate(full=True)
    for name in ["uint64", "free_first", "three", "ragged", "deeper", "ragged_raw", "clips", "grey", "video"]:
        assert plain(batch[name]) == plain(table[name].to_pylist()) == [row[name] for row in expected], name
    assert plain(batch["dynamic"]) == [row["dynamic"] for row in expected]
    assert [value["shape"] for value in table["dynamic_empty"].to_pylist()] == [[n, 3] for n in range(4)]


def test_the_schema_reads_bare_shards_after_json(zoo):
    directory, expected = zoo
    schema = tfrex.Schema.from_json(tfrex.open(directory).schema.to_json())
    assert plain(list(tfrex.open(directory / "*.tfrecord-*", schema))) == expected


@pytest.mark.parametrize("form", ["dataset", "rows", "arrow", "steps of it"])
def test_plain_write_keeps_the_values(zoo, tmp_path, form):
    directory, expected = zoo
    ds = tfrex.open(directory)
    if form == "steps of it":
        ds = ds.steps({"frame": [-1, 0], "cloud": [0, 1], "tags": [1], "any_size": [0, 2]})
        expected = plain(list(ds))
    data = {"rows": iter(ds), "arrow": ds.to_arrow()}.get(form, ds)
    tfrex.write(tmp_path / "copy", data, ds.schema if form == "rows" else None)
    assert plain(list(tfrex.open(tmp_path / "copy", ds.schema))) == expected


@pytest.mark.parametrize("form", ["subset", "rows"])
def test_saving_again_keeps_the_features(zoo, tmp_path, form):
    directory, expected = zoo
    ds = tfrex.open(directory)
    if form == "subset":
        tfrex.write_tfds(tmp_path, {"train": ds.take([True, False, True, True])}, "again")
    else:
        schema = tfrex.Schema.from_json(ds.schema.to_json())
        tfrex.write_tfds(tmp_path, {"train": (row for row in ds if row["int8"] != -2)}, "again", schema)
    assert read_with_tfds(tmp_path) == [expected[0], *expected[2:]]
    # The only feature that is declared as JPEG holds PNG files.
    expected_features = json.loads((directory / "features.json").read_text().replace('"jpeg"', '"png"'))
    assert json.loads((tmp_path / "features.json").read_text()) == expected_features
    labels = {file.name: file.read_text() for file in directory.glob("*.labels.txt")}
    assert {file.name: file.read_text() for file in tmp_path.glob("*.labels.txt")} == labels


def test_steps_match(zoo):
    directory, expected = zoo
    names = list(expected[0]["steps"])
    steps = tfrex.open(directory).steps(dict.fromkeys(names, (-1, 0, 2)))
    wanted = []
    for episode in expected:
        last = len(episode["steps"]["reward"]) - 1
        for at in range(last + 1):
            window = [max(at - 1, 0), at, min(at + 2, last)]
            row = {name: [column[k] for k in window] for name, column in episode["steps"].items()}
            row["_episode"] = {name: value for name, value in episode.items() if name != "steps"}
            wanted.append(row | {"_in_episode": {name: [at > 0, True, at + 2 <= last] for name in names}})
    assert plain(list(steps)) == wanted
    assert plain(steps[[9, 0, 4]]) == [wanted[9], wanted[0], wanted[4]]
    table = steps.to_arrow()
    table.validate(full=True)
    assert plain(table["tags"].to_pylist()) == [row["tags"] for row in wanted]
    single = [{name: row[name][1] for name in names} | {"_episode": row["_episode"]} for row in wanted]
    assert plain(list(tfrex.open(directory).steps())) == single


def test_what_tfds_writes_but_cannot_read(tmp_path):
    f = load_tfds().features
    gif = np.tile(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8), (2, 1, 1))
    features = {
        "fixed_inner": f.Sequence(f.Sequence(np.int64, length=2)),
        "fixed_outer": f.Sequence(f.Sequence(np.int64), length=2),
        "fixed_both": f.Sequence(f.Sequence(np.int64, length=1), length=2),
        "lengths": f.Sequence(f.Tensor(shape=(None,), dtype=np.int64, encoding="bytes")),
        "shapes": f.Sequence(f.Sequence(f.Tensor(shape=(None, None), dtype=np.int64, encoding="zlib"))),
        "maybe": f.Scalar(dtype=np.float32, optional=True),
        "maybe_pair": f.Tensor(shape=(2,), dtype=np.int64, optional=True),
        "gif": f.Image(),
        "sound": f.Audio(file_format="ogg", lazy_decode=True, dtype=np.float32),
        "lost": f.Sequence(f.Tensor(shape=(None,), dtype=np.int64)),
    }
    full = {
        "fixed_inner": [[1, 2], [3, 4]],
        "fixed_outer": [[], [5, 6, 7]],
        "fixed_both": [[1], [2]],
        "lengths": [[1], [2, 3]],
        "shapes": [[[[1, 2]], [[3], [4]]], [[[5]]]],
        "maybe": 0.5,
        "maybe_pair": [1, 2],
    }
    rows = [full, {**full, "fixed_inner": [], "lengths": [], "maybe": None, "maybe_pair": None}]
    files = [{"gif": io.BytesIO(image_file(gif, "GIF")), "sound": io.BytesIO(b"OggS"), "lost": [[1, 2]]} for _ in rows]
    directory = prepare(
        tmp_path, f.FeaturesDict(features), {"train": [a | b for a, b in zip(rows, files, strict=True)]}
    )
    with pytest.raises(tfrex.SchemaError, match=r"'lost'.* no boundaries"):
        tfrex.open(directory)
    found = plain(list(tfrex.open(directory, overrides={"lost": Field("int64", (None,))})))
    assert found == [row | {"gif": gif.tolist(), "sound": b"OggS", "lost": [1, 2]} for row in rows]


def test_a_root_that_is_a_sequence(tmp_path):
    f = load_tfds().features
    directory = prepare(
        tmp_path, f.Sequence({"x": np.int64, "y": f.Text()}), {"train": [{"x": [1, 2], "y": ["a", "b"]}]}, 1
    )
    tfrex.write_tfds(tmp_path / "again", {"train": tfrex.open(directory)})
    assert plain(list(tfrex.open(directory))) == read_with_tfds(directory) == read_with_tfds(tmp_path / "again")


@pytest.mark.parametrize("as_text", [False, True])
def test_the_form_with_proto_classes(zoo, tmp_path, as_text):
    directory, expected = zoo
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    features = load_tfds().builder_from_directory(directory).info.features
    children = {name: feature.to_json() for name, feature in features.items()}
    assert all("proto_cls" in node for node in children.values())
    children = {name: {**n, "content": json.dumps(n["content"])} if as_text else n for name, n in children.items()}
    (tmp_path / "features.json").write_text(json.dumps({"type": features.to_json()["type"], "content": children}))
    assert plain(list(tfrex.open(tmp_path))) == expected


def test_slices_hold_the_same_records(tmp_path):
    rows = {"train": [{"n": n} for n in range(50)], "test": [{"n": -n} for n in range(7)]}
    directory = prepare(tmp_path, load_tfds().features.FeaturesDict({"n": np.int64}), rows, shards=3)
    slices = ["[:5%]", "[5%:]", "[:3%]", "[18:22]", "[-7:]", "[:-33%]", "[12.5%:87.5%]", "[1shard]", "[:-1shard]"]
    for split in [*(f"train{part}" for part in slices), "test[2:4] + train[40:]", "train[:3]+train[1:4]"]:
        ds, expected = tfrex.open(directory, split=split), read_with_tfds(directory, split)
        assert list(ds) == ds[list(range(len(ds)))] == expected, split


def test_tfds_reads_rows_without_a_schema(tmp_path):
    def episode(n):
        steps = [
            {
                "observation": {"image": np.full((4, 5, 3), k, np.uint8), "state": np.arange(3) / 7},
                "action": np.full(2, k, np.float32),
                "points": np.ones((k + 1, 3), np.int16),
                "words": "go" * k,
                "is_last": k == n - 1,
            }
            for k in range(n)
        ]
        return {"steps": steps, "id": n, "blob": b"\xff" * n, "tokens": list(range(n)), "lists": [[1] * n, [2]]}

    rows = [episode(n) for n in (2, 0, 9)]
    tfrex.write_tfds(tmp_path / "robot" / "2.1.0", {"train": iter(rows), "val": rows[:1]}, shards=2)
    builder = load_tfds().builder_from_directory(tmp_path / "robot" / "2.1.0")
    assert (builder.name, str(builder.version), builder.info.splits["train"].shard_lengths) == (
        "robot",
        "2.1.0",
        [2, 1],
    )
    assert isinstance(builder.info.features["steps"], load_tfds().features.Dataset)
    for row, found in zip(rows, read_with_tfds(builder.data_dir), strict=True):
        steps, given = found.pop("steps"), row.pop("steps")
        assert found == plain(row)
        for name in ("action", "points", "words", "is_last"):
            assert steps[name] == [plain(step[name]) for step in given]
        for name in ("image", "state"):
            assert steps["observation"][name] == [plain(step["observation"][name]) for step in given]


def test_tfds_reads_what_a_schema_declares(tmp_path):
    schema = {
        "label": Field("int64", labels=["cat", "dog"]),
        "kinds": Field("int64", (None,), labels=["a", "b"]),
        "words": Field("string", (None,)),
        "any": Field("float32", (None, None), encoding="tensor"),
        "grey": Field("uint8", (2, 2), encoding="image"),
        "weight": Field("float32", default=1.5),
        "frames": Field("int64", (None,), sequence=True),
    }
    same = {"words": ["x"], "any": [[1.0], [2.0]], "frames": [[1], [2, 3]]}
    row = {**same, "label": "dog", "kinds": ["b", 0], "grey": np.eye(2, dtype=np.uint8)}
    tfrex.write_tfds(tmp_path, {"train": [row]}, "declared", schema)
    changed = {"label": 1, "kinds": [1, 0], "grey": [[[1], [0]], [[0], [1]]], "weight": 1.5}
    assert read_with_tfds(tmp_path) == plain(list(tfrex.open(tmp_path))) == [plain(same | changed)]
    assert load_tfds().builder_from_directory(tmp_path).info.features["label"].names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (Field("int64", optional=True), 3),
        (Field("bytes", optional=True), b"a"),
        (Field("int64", (2,), optional=True), [1, 2]),
    ],
)
def test_tfds_reads_missing_values(tmp_path, field, value):
    tfrex.write_tfds(tmp_path, {"train": [{"x": value}, {"x": None}]}, "missing", {"x": field})
    features = load_tfds().builder_from_directory(tmp_path).info.features
    assert [plain(features.deserialize_example_np(data)["x"]) for data in tfrex.read_records(tmp_path)] == [value, None]
    assert read_with_tfds(tmp_path)[0] == {"x": value}


def test_the_real_sample_matches_as_episodes_and_as_windows(corpus):
    tfds, tf = load_tfds(), import_optional_dependency("tensorflow")
    directory = next(entry["location"].parent for entry in corpus if entry["file"].startswith("octo-models__octo"))
    cameras = [f"image_{n}" for n in range(4)]
    skip = {"steps": {"observation": {name: tfds.decode.SkipDecoding() for name in cameras}}}
    expected = read_with_tfds(directory, "val", decoders=skip)
    for images in (episode["steps"]["observation"] for episode in expected):
        for name in cameras:
            images[name] = [tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE").numpy() for data in images[name]]
    ds = tfrex.open(directory, split="val")
    for found, episode in zip(ds, expected, strict=True):
        for name in cameras:
            assert np.array_equal(found["steps"]["observation"].pop(name), episode["steps"]["observation"][name])
        state = {"state": episode["steps"]["observation"]["state"]}
        assert plain(found) == {**episode, "steps": {**episode["steps"], "observation": state}}
    rows = iter(ds.steps(offsets={"observation/image_0": [-1, 0], "action": [0, 1, 2, 3]}))
    for episode in expected:
        frames, actions = episode["steps"]["observation"]["image_0"], episode["steps"]["action"]
        for at in range(len(actions)):
            row = next(rows)
            assert np.array_equal(row["observation"]["image_0"], [frames[max(at - 1, 0)], frames[at]])
            assert row["action"].tolist() == (actions + actions[-1:] * 3)[at : at + 4]
            assert row["_in_episode"]["action"].tolist() == [at + k < len(actions) for k in range(4)]
            assert plain(row["_episode"]) == {"episode_metadata": episode["episode_metadata"]}
    assert next(rows, None) is None


def test_tfds_reads_a_copy_of_the_older_form(tmp_path):
    def make_node(name, **content):
        return {"type": PACKAGE + name, "content": content}

    features = make_node(
        "features_dict.FeaturesDict",
        sound=make_node("audio_feature.Audio", file_format="wav", shape=[None], dtype="int64", sample_rate=16000),
        clip=make_node("video_feature.Video", shape=[None, 1, 1, 3], encoding_format="png", ffmpeg_extra_args=[]),
        image=make_node("image_feature.Image", shape=[1, 1, 3], dtype="uint8", encoding_format=None),
        label=make_node("class_label_feature.ClassLabel", num_classes=2),
        text=make_node("text_feature.Text", use_encoder=False),
        pair=make_node("translation_feature.Translation", languages=["en"]),
        box=make_node("bounding_boxes.BBoxFeature"),
        metadata=make_node("features_dict.FeaturesDict"),
    )
    frames = [image_file(np.full((1, 1, 3), 9, np.uint8), "PNG")]
    values = {"sound": [3], "clip": frames, "image": frames, "label": [1], "text": [b"a"], "pair/en": [b"b"]}
    source = make_directory(tmp_path / "source", {"train": [[serialize_example(values, box=[0.5] * 4)]]}, features)
    dataset = tfrex.open(source)
    tfrex.write_tfds(tmp_path / "copy" / "1.0.0", {"train": dataset})
    assert read_with_tfds(tmp_path / "copy" / "1.0.0") == [plain(dataset[0])]
