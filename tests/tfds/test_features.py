"""features.json as a schema, and the fields that take several keys."""

import json
import sys

import numpy as np
import pytest

import tfrex
from tests.support import save_records, serialize_example
from tests.tfds.by_hand import PACKAGE, features_dict, make_directory, sequence, tensor
from tests.tfds.reference import image_file, plain
from tfrex import Field


def ints(*values):
    return np.array(values, np.int64)


def ragged(flat, *lengths):
    lists = {f"x/ragged_row_lengths_{level}": ints(*sizes) for level, sizes in enumerate(lengths)}
    return serialize_example({"x/ragged_flat_values": ints(*flat), **lists})


@pytest.mark.parametrize(
    ("value", "shape", "payload"),
    [
        ([[7, 8], [], [9]], (), ragged([7, 8, 9], [2, 0, 1])),
        ([], (), ragged([], [])),
        ([[[1, 2], [3, 4]], [[5, 6]]], (2,), ragged([1, 2, 3, 4, 5, 6], [2, 1])),
        ([[[1], [2, 3]], [[4]]], (), ragged([1, 2, 3, 4], [2, 1], [1, 2, 1])),
        ([[], [[]]], (), ragged([], [0, 1], [0])),
    ],
)
def test_ragged_keys_both_ways(tmp_path, value, shape, payload):
    schema = {"x": Field("int64", shape, outer=(None,) * (1 + payload.count(b"row_lengths")))}
    assert plain(list(tfrex.open(save_records(tmp_path / "in", [payload] * 2), schema))) == [{"x": value}] * 2
    for data in ([{"x": value}], {"x": [value]}):
        tfrex.write(tmp_path / "out", data, schema, overwrite=True)
        assert list(tfrex.read_records(tmp_path / "out")) == [payload]


@pytest.mark.parametrize("lengths", [[1], [3], [3, -1], [2**63 - 1, 2**63 - 1, 4]])
def test_row_lengths_must_add_up(tmp_path, lengths):
    path = save_records(tmp_path / "in", [ragged([1], [1]), ragged([1, 2], lengths)])
    with pytest.raises(tfrex.SchemaError, match=r"record 1, feature 'x'.* does not add up"):
        list(tfrex.open(path, {"x": Field("int64", outer=(None, None))}))


def test_fixed_lengths_are_checked(tmp_path):
    path = save_records(tmp_path / "in", [ragged([1, 2], [2]), ragged([1, 2, 3], [2, 1])])
    with pytest.raises(tfrex.SchemaError, match=r"record 1, feature 'x'.* 2 items, found 1"):
        list(tfrex.open(path, {"x": Field("int64", outer=(None, 2))}))


@pytest.mark.parametrize("shape", [(3, 1), (-1, -2), (-1, 2), (2**62, 0)])
def test_a_stored_shape_must_fit_its_value(tmp_path, shape):
    rows = [serialize_example({"x/shape": list(sizes), "x/value": [b"ab"]}) for sizes in [(1, 2), shape]]
    ds = tfrex.open(
        save_records(tmp_path / "in", rows), {"x": Field("uint8", (None, None), encoding="raw", with_shape=True)}
    )
    assert ds[0]["x"].tolist() == [[97, 98]]
    with pytest.raises(tfrex.SchemaError, match=r"record 1, feature 'x'.* stored as shape"):
        list(ds)


def test_the_older_form(tmp_path):
    def old(name, **content):
        return {"type": PACKAGE + name, "content": content}

    features = old(
        "features_dict.FeaturesDict",
        image=old("image_feature.Image", shape=[None, None, 1], dtype="uint8", encoding_format="png"),
        label=old("class_label_feature.ClassLabel", num_classes=2),
        text=old("text_feature.Text"),
        pair=old("translation_feature.Translation", languages=["en"]),
        box=old("bounding_boxes.BBoxFeature"),
        type=old("sequence_feature.Sequence", feature=old("feature.Tensor", shape=[2], dtype="int8"), length=None),
        sound=old("audio_feature.Audio", file_format=None, shape=[None], dtype="int64", sample_rate=None),
    )
    stored = {"label": [1], "text": [b"a"], "pair/en": [b"b"], "box": [0.5] * 4, "type": [1, 2], "sound": [3]}
    stored["image"] = [image_file(np.full((1, 1), 9, np.uint8), "PNG")]
    make_directory(tmp_path, {"train": [[serialize_example(stored)]]}, features)
    (tmp_path / "label.labels.txt").write_bytes(b"\xef\xbb\xbf no\r\n\r\nyes\r\n")
    ds = tfrex.open(tmp_path)
    changed = {"image": [[[9]]], "label": 1, "text": b"a", "pair": {"en": b"b"}, "type": [[1, 2]]}
    assert plain(ds[0]) == {"box": [0.5] * 4, "sound": [3], **changed}
    assert ds.schema["label"].labels == ("no", "yes")


def test_unknown_classes_are_read_as_stored_and_never_imported(tmp_path, monkeypatch):
    (tmp_path / "plugin_of_a_file.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    custom = {"pythonClassName": "plugin_of_a_file.Custom", "jsonFeature": {"json": '{"size": 2}'}}
    subclass = {**tensor("int8", (2, 1)), "pythonClassName": "plugin_of_a_file.Mine"}
    features = features_dict(one=custom, parts=sequence(custom), mine=subclass)
    payload = serialize_example({"one": [b"ab"], "parts/a": [1.5, 2.5], "parts/b": [3], "mine": [4, 5]})
    ds = tfrex.open(make_directory(tmp_path / "in", {"train": [[payload]]}, features))
    assert plain(ds[0]) == {"one": [b"ab"], "parts": {"a": [1.5, 2.5], "b": [3]}, "mine": [[4], [5]]}
    assert "plugin_of_a_file" not in sys.modules
    tfrex.write_tfds(tmp_path / "out", {"train": ds})
    assert json.loads((tmp_path / "out" / "features.json").read_text()) == features
    assert list(tfrex.read_records(tmp_path / "out")) == [payload]


def test_columns_and_overrides(robot):
    smaller = Field("uint8", (None, None, 1), encoding="image", resize=(2, 2))
    ds = tfrex.open(robot, columns=["steps/observation"], overrides={"steps/observation/image": smaller})
    assert list(ds.schema.leaves()) == ["steps/observation/image", "steps/observation/state"]
    assert ds[0]["steps"]["observation"]["image"].tolist() == [[[[at]] * 2] * 2 for at in range(3)]
    tfrex.write_tfds(robot.parent / "small", {"train": ds})
    assert plain(list(tfrex.open(robot.parent / "small"))) == plain(list(ds))
    assert "dataset_feature.Dataset" in (robot.parent / "small" / "features.json").read_text()
    with pytest.raises(tfrex.SchemaError, match="did you mean 'steps/action'"):
        tfrex.open(robot, overrides={"steps/actoin": "int64"})


def test_labels_are_compared_and_survive_json():
    schema = tfrex.Schema({"label": Field("int64", labels=[f"class {n}" for n in range(1000)])})
    assert tfrex.Schema.from_json(schema.to_json())["label"].labels[999] == "class 999"
    assert schema["label"] != Field("int64", labels=[*schema["label"].labels[:-1], "other"])
    assert len(repr(schema)) < 200


def make_episodes(directory, **features):
    """One episode of two steps, with an action of 14 values and a raw state of 4."""
    step = features_dict(action=tensor("float32", [14]), state=tensor("float32", [4], encoding="bytes"), **features)
    payload = serialize_example({"steps/action": [0.5] * 28, "steps/state": [bytes(16)] * 2})
    return make_directory(directory, {"train": [[payload]]}, features_dict(steps=sequence(step), **features))


@pytest.mark.parametrize("option", ["schema", "overrides"])
@pytest.mark.parametrize(
    "fields",
    [
        {"action": Field("float32", (None, 7))},
        {"action": Field("float32", (4, 7))},
        {"action": Field("float32", (None,))},
        {"action": Field("float32", (14, None))},
        {"renamed": Field("float32", (None, 7), key="steps/action")},
        {"state": Field("int32", (4,), encoding="raw", outer=(None,))},
        {"state": Field("float64", (None,), encoding="raw", outer=(None,))},
    ],
    ids=repr,
)
def test_a_field_that_contradicts_features_json_is_refused(tmp_path, option, fields):
    with pytest.raises(tfrex.SchemaError, match=r"features\.json.*expected a field that matches"):
        tfrex.open(make_episodes(tmp_path), **{option: {"steps": fields}})


@pytest.mark.parametrize("shape", [(None, 14), (2, 14), (None, 2, 7), (None, 14, 1)])
def test_a_shape_that_keeps_the_step_boundaries_is_accepted(tmp_path, shape):
    dataset = tfrex.open(make_episodes(tmp_path), {"steps": {"action": Field("float32", shape)}})
    assert len(dataset[0]["steps"]["action"]) == 2


def test_an_empty_features_dict_is_an_empty_dict(tmp_path):
    dataset = tfrex.open(make_episodes(tmp_path / "source", metadata=features_dict()))
    tfrex.write_tfds(tmp_path / "copy", {"train": dataset})
    tfrex.write_tfds(tmp_path / "rows", {"train": list(dataset)}, schema=dataset.schema)
    tfrex.write_tfds(tmp_path / "inferred", {"train": list(dataset)})
    rows = [dataset[0], next(iter(dataset)), next(dataset.batches(1)), dataset.to_arrow().to_pylist()[0]]
    for row in [*rows, tfrex.open(tmp_path / "copy")[0], tfrex.open(tmp_path / "rows")[0]]:
        assert row["metadata"] == row["steps"]["metadata"] == {}
    step = dataset.steps()[1]
    assert step["metadata"] == step["_episode"]["metadata"] == {}


def test_columns_select_an_empty_features_dict(tmp_path):
    make_episodes(tmp_path, metadata=features_dict())
    assert list(tfrex.open(tmp_path, columns=["steps/action"]).schema) == ["steps"]
    assert tfrex.open(tmp_path, columns=["metadata"])[0] == {"metadata": {}}


@pytest.mark.parametrize(
    ("key", "value"), [("name", "other"), ("splits", [{"name": "train", "shardLengths": ["1", "1", "1"]}])]
)
def test_shards_that_the_metadata_misnames_are_listed(tmp_path, key, value):
    make_directory(tmp_path, {"train": [[1], [2]]})
    info_path = tmp_path / "dataset_info.json"
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {key: value}))
    with pytest.raises(tfrex.SourceError, match=r"does not list: data-train\.tfrecord-00000-of-00002.*a glob$"):
        tfrex.open(tmp_path)


@pytest.mark.parametrize(("decode", "expected"), [(False, "jpeg"), (True, "png")])
@pytest.mark.parametrize(("kind", "shape"), [("image", [2, 2, 3]), ("video", [-1, 2, 2, 3])])
def test_a_copy_declares_the_image_format_that_it_stores(tmp_path, kind, shape, decode, expected):
    content = {"shape": {"dimensions": shape}, "dtype": "uint8", "encodingFormat": "jpeg"}
    node = {"pythonClassName": f"{PACKAGE}{kind}_feature.{kind.title()}", kind: content}
    payload = serialize_example(x=[image_file(np.zeros((2, 2, 3), np.uint8), "JPEG")])
    dataset = tfrex.open(make_directory(tmp_path / "source", {"train": [[payload]]}, features_dict(x=node)))
    tfrex.write_tfds(tmp_path / "copy", {"train": list(dataset) if decode else dataset}, schema=dataset.schema)
    features = json.loads((tmp_path / "copy" / "features.json").read_text())
    assert features["featuresDict"]["features"]["x"][kind]["encodingFormat"] == expected
