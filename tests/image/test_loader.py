import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tfrex
from tests.image.helpers import (
    RGB,
    create_noise,
    create_smooth_image,
    crop_with_pillow,
    encode_image,
    get_differences,
    load_batch,
    open_rows,
    transform_files,
)
from tfrex import Field, image
from tfrex.kernels.image import batch_decoder

TRAIN = [image.RandomResizedCrop(16), image.RandomHorizontalFlip()]
NOISE = create_noise(30, 40)
PNG = encode_image(NOISE)
CLASSES = (NOISE[..., 0] > 128).astype(np.uint8) * 8
MASK = Field("uint8", (None, None), encoding="image", palette_indices=True)


def encode_palette_png(indices, **options):
    mask = Image.fromarray(indices).convert("P")
    mask.putpalette(np.random.default_rng(0).bytes(3 * 256))
    return encode_image(mask, **options)


def create_loader(batch_size=4, dataset=None, **options):
    dataset = dataset or open_rows([{"x": PNG}] * 24, {"x": RGB})
    return tfrex.Loader(dataset, batch_size, image_transforms={"x": TRAIN}, **options)


def read_epoch(loader):
    return np.concatenate([batch["x"] for batch in loader])


def count_distinct(images):
    return len(np.unique(images, axis=0))


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {"image_format": "JPEG"}) for mode in ("RGB", "L", "CMYK")),
        ("RGB", {"image_format": "JPEG", "progressive": True}),
        *((mode, {}) for mode in ("RGB", "L", "P", "RGBA")),
        ("RGB", {"image_format": "WEBP"}),
    ],
)
def test_random_crop_matches_pillow_for_the_saved_geometry(mode, options, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(batch_decoder, "NATIVE_FORMATS", frozenset())
    sizes = [(1, 1), (1, 90), (90, 1), (37, 53), (150, 120), (301, 333)] * 2
    files = [encode_image(create_smooth_image(*size).convert(mode), **options) for size in sizes]
    transforms = [image.RandomResizedCrop((40, 48)), image.RandomHorizontalFlip(), image.SaveGeometry()]
    batch = load_batch(open_rows([{"x": file} for file in files], {"x": RGB}), {"x": transforms})
    for row, file in enumerate(files):
        expected = crop_with_pillow(Image.open(io.BytesIO(file)).convert("RGB"), batch["geometry"], row)
        assert get_differences(batch["x"][row], expected).mean() < (2 if "JPEG" in options.values() else 0.5)


def test_very_large_jpeg_is_resized():
    halves = Image.fromarray(np.uint8([[50, 200]])).resize((65000, 500), Image.Resampling.NEAREST)
    pixels = transform_files([encode_image(halves, "JPEG")], image.Resize((4, 100)))[0]
    assert (pixels[:, :49] == 50).all()
    assert (pixels[:, 51:] == 200).all()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(("size", "padding"), [((30, 40), 4), ((70, 95), 0)])
def test_padding_matches_numpy(mode, size, padding):
    fill, options = (7, {"constant_values": 7}) if mode == "constant" else (0, {})
    crop = image.RandomCrop(size, padding, True, fill, mode)
    dataset = open_rows([{"x": PNG}] * 20, {"x": RGB})
    batch = load_batch(dataset, {"x": [crop, image.RandomHorizontalFlip(), image.SaveGeometry()]})
    padded = Image.fromarray(np.pad(NOISE, [(60, 60), (60, 60), (0, 0)], mode, **options))
    batch["geometry"]["crop"][:, :2] += 60
    assert_array_equal(batch["x"], [crop_with_pillow(padded, batch["geometry"], row) for row in range(20)])


@pytest.mark.parametrize("is_channels_first", [False, True])
def test_normalize_scales_to_one_and_standardizes(is_channels_first):
    mean, std = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)
    pixels = transform_files([PNG], [image.Normalize(mean, std)] + [image.ToChannelsFirst()] * is_channels_first)[0]
    assert pixels.dtype == np.float32
    assert_allclose(pixels.transpose(1, 2, 0) if is_channels_first else pixels, (NOISE / 255 - mean) / std, atol=1e-5)


def test_images_of_differing_output_size_can_be_padded():
    dataset = open_rows([{"x": PNG}, {"x": encode_image(create_noise(60, 30))}], {"x": RGB})
    assert load_batch(dataset, {"x": [image.Resize(15), image.ToChannelsFirst()]}, pad=0)["x"].shape == (2, 3, 30, 20)


def test_raw_pixels_give_the_same_result_as_files():
    field = Field("uint8", NOISE.shape, encoding="raw")
    assert_array_equal(transform_files([NOISE.tobytes()] * 5, TRAIN, field), transform_files([PNG] * 5, TRAIN))


def test_field_resize_precedes_the_transforms():
    field = Field("uint8", (None, None, 3), encoding="image", resize=(15, 10))
    expected = transform_files([PNG], [image.Resize((15, 10)), image.CenterCrop(6)])
    assert get_differences(transform_files([PNG], image.CenterCrop(6), field), expected).max() <= 1


def test_missing_images_stay_missing():
    field = Field("uint8", (None, None, 3), encoding="image", optional=True)
    dataset = open_rows([{}, {"x": PNG}], {"x": field})
    column = load_batch(dataset, {"x": [image.CenterCrop((30, 40)), image.ToChannelsFirst()]})["x"]
    assert column.mask.reshape(2, -1).all(axis=1).tolist() == [True, False]
    assert_array_equal(column.data[1], NOISE.transpose(2, 0, 1))


@pytest.mark.parametrize("outer", [(3,), (None,)])
def test_frames_of_a_row_share_one_draw(outer):
    field = Field("uint8", (None, None, 3), encoding="image", outer=outer)
    rows = list(transform_files([[PNG] * 3] * 4, TRAIN, field))
    assert [count_distinct(frames) for frames in rows] == [1] * 4
    assert count_distinct(rows) == 4


def test_frames_of_an_rlds_window_share_one_draw(tmp_path):
    steps = [{"camera": {"image": NOISE}, "reward": 0.0}] * 4
    tfrex.write_tfds(tmp_path / "robot", {"train": [{"steps": steps}] * 2})
    windows = tfrex.open(tmp_path / "robot", split="train").steps({"camera/image": [-2, -1, 0]})
    batch = load_batch(windows, {"camera/image": [*TRAIN, image.SaveGeometry()]})
    assert count_distinct(batch["camera"]["image"]) == 8
    for row, frames in enumerate(batch["camera"]["image"]):
        expected = crop_with_pillow(Image.fromarray(NOISE), batch["geometry"], row)
        assert get_differences(frames, [expected] * 3).max() <= 2


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3}, {"batch_size": 7}])
def test_draws_depend_only_on_the_position(options):
    assert_array_equal(read_epoch(create_loader(**options)), read_epoch(create_loader()))


def test_draws_repeat_after_a_resume():
    loader, resumed = create_loader(), create_loader()
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_array_equal(read_epoch(resumed), read_epoch(batches))


@pytest.mark.parametrize("shuffle", [False, True])
def test_draws_differ_between_epochs_ranks_seeds_and_mixed_datasets(shuffle):
    mixed = tfrex.mix([open_rows([{"x": PNG}] * 6, {"x": RGB})] * 2)
    loaders = [
        create_loader(dataset=mixed, shuffle=shuffle, seed=seed, rank=rank, world_size=2)
        for seed in (0, 1)
        for rank in (0, 1)
    ]
    assert count_distinct(np.concatenate([read_epoch(loader) for loader in loaders * 2])) == 48


@pytest.mark.parametrize("damage", ["cut", "cut and terminated", "zeroed"])
def test_corruption_below_the_crop_is_an_error(damage):
    file = encode_image(create_noise(200, 200), "JPEG")
    suffix = {"cut": b"", "cut and terminated": b"\xff\xd9", "zeroed": bytes(298) + b"\xff\xd9"}[damage]
    with pytest.raises(tfrex.SchemaError, match="cannot decode the jpeg") as exc_info:
        transform_files([file, file[:-300] + suffix], image.CenterCrop(8))
    assert (exc_info.value.record, exc_info.value.feature) == (1, "x")


def test_replacing_a_corrupted_image_keeps_the_other_draws():
    rows = [{"x": PNG[:-40] if row == 5 else PNG} for row in range(24)]
    loader = create_loader(dataset=open_rows(rows, {"x": RGB}, on_decode_error=lambda error: None), shuffle=False)
    is_equal = (read_epoch(loader) == read_epoch(create_loader(shuffle=False))).all(axis=(1, 2, 3))
    assert (np.flatnonzero(~is_equal).tolist(), loader.replaced_row_count) == ([5], 1)


def test_mask_shares_the_draw_and_is_neither_blended_nor_normalized():
    dataset = open_rows([{"x": PNG, "mask": encode_palette_png(CLASSES)}] * 6, {"x": RGB, "mask": MASK})
    batch = load_batch(dataset, {("x", "mask"): [*TRAIN, image.SaveGeometry(), image.Normalize(0.5, 0.5)]})
    mask = Image.fromarray(CLASSES)
    expected = [crop_with_pillow(mask, batch["geometry"], row, Image.Resampling.NEAREST) for row in range(6)]
    assert_array_equal(batch["mask"], np.array(expected), strict=True)


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"transparency": 0}])
def test_palette_indices_are_read(options):
    assert_array_equal(open_rows([{"x": encode_palette_png(CLASSES, **options)}], {"x": MASK})[0]["x"], CLASSES)


@pytest.mark.parametrize("file", [PNG, encode_image(CLASSES, "JPEG")], ids=["RGB", "JPEG"])
def test_palette_indices_reject_other_images(file):
    with pytest.raises(tfrex.SchemaError, match="palette_indices needs a palette or grey PNG"):
        open_rows([{"x": file}], {"x": MASK})[0]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_nearest_resize_keeps_class_numbers(dtype):
    field = Field(dtype, (None, None), encoding="image", resize=(13, 17), interpolation="nearest")
    expected = Image.fromarray(CLASSES).resize((17, 13), Image.Resampling.NEAREST)
    assert_array_equal(open_rows([{"x": encode_image(CLASSES.astype(dtype))}], {"x": field})[0]["x"], expected)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("box_format", ["xyxy", "yxyx", "xywh"])
def test_boxes_follow_the_pixels(box_format, normalized):
    def format_box(left, top, right, bottom, width, height):
        formats = {"xyxy": (left, top, right, bottom), "xywh": (left, top, right - left, bottom - top)}
        box = np.array(formats.get(box_format, formats["xyxy"])) / ([width, height] * 2 if normalized else 1)
        return box[[1, 0, 3, 2]] if box_format == "yxyx" else box

    mask = Image.new("L", (40, 30))
    mask.paste(1, (12, 8, 28, 19))
    rows = [{"x": encode_image(mask), "boxes": format_box(12, 8, 28, 19, 40, 30).tolist() * 2}] * 12
    transforms = [image.RandomCrop((20, 22)), image.Resize((40, 66)), image.RandomHorizontalFlip()]
    dataset = open_rows(rows, {"x": MASK, "boxes": Field("float32", (None, 4))})
    batch = load_batch(dataset, {"x": [*transforms, image.SaveGeometry()]})
    boxes = image.transform_boxes(batch["boxes"], batch["geometry"], format=box_format, normalized=normalized)
    expected = [[format_box(*Image.fromarray(pixels).getbbox(), 66, 40)] * 2 for pixels in batch["x"]]
    assert_allclose(boxes.padded(), expected, atol=1e-4)


def test_fields_of_one_draw_need_one_size():
    dataset = open_rows([{"x": PNG, "mask": encode_image(CLASSES[1:])}], {"x": RGB, "mask": MASK})
    with pytest.raises(tfrex.SchemaError, match=r"one size; found \(30, 40\) and \(29, 40\)"):
        load_batch(dataset, {("x", "mask"): TRAIN})


def test_image_smaller_than_random_crop_is_an_error():
    with pytest.raises(tfrex.SchemaError, match=r"record 1.*found 30 by 40; pass pad_if_needed"):
        transform_files([encode_image(create_noise(32, 32)), PNG], image.RandomCrop(32))


@pytest.mark.parametrize(
    ("image_transforms", "message"),
    [
        (TRAIN, "must be a dict"),
        ({"y": TRAIN}, "names no field"),
        ({"bytes": TRAIN}, "needs a field of images"),
        ({"x": [np.flip]}, "takes transforms of tfrex.image"),
        ({"x": TRAIN, ("x",): TRAIN}, "distinct"),
        ({"x": [image.ToChannelsFirst(), *TRAIN]}, "must follow"),
        ({"x": [image.Resize(9, "bicubic"), *TRAIN]}, "one interpolation"),
        ({"x": image.Normalize([0.5] * 2, 1)}, "each of the field's channels"),
        ({"x": image.Normalize(127.5, 127.5)}, "divide mean and std by 255"),
        ({"x": image.RandomCrop(8, fill=256)}, "fill=256 does not fit"),
        ({"x": image.RandomCrop(8, fill={"y": 1})}, "keys of fill"),
        ({"x": [image.RandomCrop(8, padding_mode="edge"), image.Resize(4)]}, "only flips may follow"),
        ({"x": image.SaveGeometry("bytes")}, "would replace a field"),
    ],
)
def test_invalid_transforms_are_rejected_before_reading(image_transforms, message):
    dataset = open_rows([{}], {"x": RGB, "bytes": "bytes"})
    with pytest.raises((TypeError, ValueError, tfrex.SchemaError), match=message):
        tfrex.Loader(dataset, image_transforms=image_transforms)


def test_flips_have_the_given_probability():
    dataset = open_rows([{"x": b"ab"}] * 2000, {"x": Field("uint8", (1, 2), encoding="raw")})
    assert 0.27 < (load_batch(dataset, {"x": image.RandomHorizontalFlip(0.3)})["x"][:, 0, 0] == ord("b")).mean() < 0.33
