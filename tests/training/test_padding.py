import numpy as np
import pytest

import tfrex
from tfrex import Field

IMAGE = Field("uint8", (None, None, 3), encoding="image")
IMAGES = [np.full((4, 6, 3), 1, np.uint8), np.full((5, 3, 3), 2, np.uint8)]


@pytest.fixture
def load_batch(tmp_path):
    def load(schema, rows, **options):
        tfrex.write(tmp_path / "data", rows, schema=schema, overwrite=True)
        return next(iter(tfrex.Loader(tfrex.open(tmp_path / "data", schema), len(rows), shuffle=False, **options)))

    return load


def pad_with_numpy(arrays, shape, value):
    widths = [[(0, size - found) for size, found in zip(shape, np.shape(array), strict=True)] for array in arrays]
    return np.stack([np.pad(array, width, constant_values=value) for array, width in zip(arrays, widths, strict=True)])


@pytest.mark.parametrize(
    ("options", "shape", "value"),
    [
        ({"pad": {"x": 9}}, (5, 6, 3), 9),
        ({"pad": 0}, (5, 6, 3), 0),
        ({"pad_to": {"x": (8, 7)}}, (8, 7, 3), 0),
        ({"pad_to": {"x": (8, 7, 3)}, "pad": 9}, (8, 7, 3), 9),
        ({"pad_to": {"x": (None, 7)}}, (5, 7, 3), 0),
        ({"pad_to": {"x": 8}}, (8, 6, 3), 0),
        ({"pad_to": (8, 7)}, (8, 7, 3), 0),
    ],
)
def test_images_are_padded_in_height_and_width(load_batch, options, shape, value):
    batch = load_batch({"x": IMAGE}, [{"x": image} for image in IMAGES], **options)
    np.testing.assert_array_equal(batch["x"], pad_with_numpy(IMAGES, shape, value), strict=True)


@pytest.mark.parametrize(
    ("field", "shapes"),
    [
        (Field("int64", (2, None)), [(2, 1), (2, 3)]),
        (Field("int64", (None,), sequence=True), [(1, 3), (2, 2)]),
        (Field("int64", (2, None), sequence=True), [(1, 2, 3), (2, 2, 1)]),
        (Field("int64", (), outer=(None, None)), [(1, 3), (2, 2)]),
        (Field("float32", (None, None), encoding="tensor"), [(1, 3), (2, 2)]),
        (Field("float32", (None, None), encoding="raw", with_shape=True), [(1, 3), (2, 2)]),
        (Field("uint8", (None, None, 3), encoding="image", outer=(None,)), [(1, 4, 2, 3), (2, 3, 5, 3)]),
        (Field("uint8", (None, None, 3), encoding="image", outer=(2,)), [(2, 4, 2, 3), (2, 3, 5, 3)]),
    ],
    ids=repr,
)
def test_every_free_dimension_is_padded(load_batch, field, shapes):
    arrays = [np.arange(np.prod(shape)).reshape(shape).astype(field.dtype) for shape in shapes]
    batch = load_batch({"x": field}, [{"x": array} for array in arrays], pad=99)
    np.testing.assert_array_equal(batch["x"], pad_with_numpy(arrays, np.max(shapes, axis=0), 99), strict=True)


def test_batch_of_missing_images_keeps_dtype_and_fixed_dimensions(load_batch):
    schema = {"id": "int64", "x": Field("uint8", (None, None, 3), encoding="image", optional=True)}
    batch = load_batch(schema, [{"id": 0}, {"id": 1}], pad=7, pad_to={"x": (2, 2)})
    np.testing.assert_array_equal(batch["x"], np.full((2, 2, 2, 3), 7, np.uint8), strict=True)


def test_scalar_pad_applies_to_the_numeric_fields_that_need_it(load_batch):
    schema = {
        "a": {"ids": Field("int64", (None,))},
        "score": Field("float32", optional=True),
        "flag": Field("bool"),
        "words": Field("string", (None,)),
    }
    rows = [
        {"a": {"ids": [1]}, "score": 2, "flag": True, "words": []},
        {"a": {"ids": [2, 3]}, "flag": False, "words": []},
    ]
    batch = load_batch(schema, rows, pad=-1)
    assert batch["a"]["ids"].tolist() == [[1, -1], [2, 3]] and batch["score"].tolist() == [2, -1]
    assert isinstance(batch["words"], tfrex.Ragged)


@pytest.mark.parametrize(("dtype", "expected"), [("string", [["a", ""]]), ("bytes", [[b"a", b""]])])
def test_text_is_padded_with_the_empty_value(load_batch, dtype, expected):
    assert load_batch({"x": Field(dtype, (None,))}, [{"x": ["a"]}], pad_to={"x": 2})["x"].tolist() == expected


def test_pad_to_extends_a_fixed_shape(load_batch):
    assert load_batch({"x": Field("int64", 2)}, [{"x": [1, 2]}], pad_to={"x": 3})["x"].tolist() == [[1, 2, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_to": {"x": (5, 5)}}, r"need shape \(5, 6, 3\), more than \(5, 5, 3\)"),
        ({"pad_to": {"x": (8, 8, 2)}}, "at least 3 in dimension 2"),
        ({"pad_to": {"x": (8,)}}, "a size for each free dimension"),
        ({"pad_to": {"id": 4}}, "found a scalar field"),
        ({"pad_to": {"y": 4}}, "pad_to names no field"),
        ({"pad": -1}, "-1 does not fit uint8"),
        ({"pad": {"x": 0.5}}, "0.5 does not fit uint8"),
        ({"pad": {"x": [1, 2, 3]}}, "must be a scalar"),
    ],
)
def test_padding_that_cannot_apply_is_refused(load_batch, options, message):
    with pytest.raises(tfrex.SchemaError, match=message):
        load_batch({"id": "int64", "x": IMAGE}, [{"id": 0, "x": image} for image in IMAGES], **options)


def test_scalar_pad_to_needs_a_free_dimension(load_batch):
    with pytest.raises(ValueError, match="pad_to=4 needs a numeric field with a free dimension"):
        load_batch({"x": "int64"}, [{"x": 1}], pad_to=4)


def test_ragged_of_arrays_is_padded_in_every_dimension():
    padded = tfrex.Ragged(IMAGES, [0, 2, 2]).padded(9)
    np.testing.assert_array_equal(padded, [pad_with_numpy(IMAGES, (5, 6, 3), 9), np.full((2, 5, 6, 3), 9)])


@pytest.mark.parametrize(
    ("field", "values", "options", "expected"),
    [
        (Field("int64", (None,)), [[1, 2, 3], [], [4]], {"truncate": {"x": 2}}, [[1, 2], [0, 0], [4, 0]]),
        (Field("int64", (None,)), [[1, 2, 3], [4]], {"truncate": {"x": 2}, "pad_to": 3}, [[1, 2, 0], [4, 0, 0]]),
        (Field("int8", (None,), encoding="raw"), [[1, 2, 3], [4]], {"truncate": {"x": 2}}, [[1, 2], [4, 0]]),
        (Field("int64", (3,)), [[1, 2, 3]], {"truncate": {"x": 1}, "pad_to": {"x": 2}}, [[1, 0]]),
        (Field("int64", (None,), sequence=True), [[[1], [2, 3]], [[4]]], {}, [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
        (Field("int64", optional=True), [1, None], {}, [1, 0]),
    ],
)
def test_the_mask_marks_the_values_that_remain_after_truncation(load_batch, field, values, options, expected):
    batch = load_batch({"x": field}, [{"x": value} for value in values], pad=0, return_masks=True, **options)
    assert batch["x"].tolist() == expected
    np.testing.assert_array_equal(batch["_mask"]["x"], np.array(expected) > 0, strict=True)


def test_the_mask_of_an_image_has_no_channel_dimension(load_batch):
    batch = load_batch({"x": IMAGE}, [{"x": image} for image in IMAGES], pad=0, return_masks=True)
    np.testing.assert_array_equal(batch["_mask"]["x"], batch["x"][..., 0] > 0, strict=True)


@pytest.mark.parametrize("bounds", [np.s_[:2], np.s_[1:], np.s_[-2:], np.s_[:-1], np.s_[::-2], np.s_[3:1], np.s_[:99]])
def test_a_second_index_slices_each_row_as_a_list(bounds):
    rows = [[1, 2, 3, 4, 5], [], None, [6], [7, 8, 9]]
    ragged = tfrex.Ragged.from_lengths(np.arange(1, 10), [5, 0, 0, 1, 3], [row is None for row in rows])
    assert ragged[:, bounds].to_list() == [row and row[bounds] for row in rows]
    assert ragged[[4, 0], bounds].to_list() == [rows[4][bounds], rows[0][bounds]]
    assert ragged[0, bounds].tolist() == rows[0][bounds]
