"""The PyTorch Loader's `device`. The CUDA cases skip without a GPU."""

import io

import numpy as np
import pytest
from PIL import Image

import tfrex
from tests.support import import_optional_dependency
from tfrex import image

pytestmark = pytest.mark.partner

TRAINING = [image.RandomResizedCrop(48), image.RandomHorizontalFlip()]
FINISH = [image.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4)), image.ToChannelsFirst()]


@pytest.fixture(autouse=True)
def torch():
    return import_optional_dependency("torch")


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def encode_image(size=(90, 70), mode="RGB", file_format="JPEG", **options):
    pixels = np.random.default_rng(size).integers(0, 256, (6, 7, 3), np.uint8)
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).convert(mode)
    picture.save(stream := io.BytesIO(), file_format, **options)
    return stream.getvalue()


def write_images(path, files, **options):
    tfrex.write(path, [{"id": index, "image": data} for index, data in enumerate(files)])
    return tfrex.open(
        path, {"id": "int64", "image": tfrex.Field("uint8", (None, None, 3), encoding="image")}, **options
    )


@pytest.fixture
def dataset(tmp_path):
    return write_images(tmp_path / "images", [encode_image((60 + index, 90 - index)) for index in range(23)])


def load_images(dataset, transforms, batch_size=5, **options):
    loader = tfrex.torch.Loader(dataset, batch_size, image_transforms={"image": transforms}, **options)
    return np.concatenate([batch["image"].cpu().numpy() for batch in loader])


def test_nested_tensors_of_a_transform_reach_the_device(dataset):
    loader = tfrex.torch.Loader(dataset, 5, device="meta", transform=lambda batch, _: ({"x": [batch["id"]]}, "text"))
    inputs, text = next(iter(loader))
    assert (inputs["x"][0].device.type, text) == ("meta", "text")


@pytest.mark.parametrize("finish", [FINISH, FINISH[:1], FINISH[1:], []])
def test_normalization_on_the_device_matches_numpy(dataset, device, finish):
    actual, expected = (load_images(dataset, TRAINING + finish, device=value) for value in (device, None))
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_images_are_copied_as_uint8(dataset, torch, monkeypatch):
    dtypes = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: dtypes.add(tensor.dtype) or tensor)
    load_images(dataset, TRAINING + FINISH, device="cpu")
    assert dtypes == {torch.uint8, torch.int64}


def test_a_transform_receives_normalized_images(dataset, device):
    actual = load_images(dataset, TRAINING + FINISH, device=device, transform=lambda batch, _: batch)
    np.testing.assert_array_equal(actual, load_images(dataset, TRAINING + FINISH), strict=True)


def test_kept_images_are_normalized(dataset, device):
    options = {"image_transforms": {"image": TRAINING + FINISH}}
    batch = next(iter(tfrex.torch.Loader(dataset, 5, device=device, keep=["image"], **options)))
    np.testing.assert_array_equal(batch["image"], next(iter(tfrex.Loader(dataset, 5, **options)))["image"], strict=True)


def test_jagged_tensors_reach_the_device(tmp_path, device):
    tfrex.write(tmp_path / "tokens", [{"tokens": [1, 2]}, {"tokens": [3]}])
    (batch,) = tfrex.torch.Loader(tfrex.open(tmp_path / "tokens"), 2, False, ragged="jagged", device=device)
    assert (batch["tokens"].device.type, [row.tolist() for row in batch["tokens"].unbind()]) == (device, [[1, 2], [3]])


def test_a_missing_gpu_is_reported_by_the_constructor(dataset, torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="device='cuda' needs CUDA"):
        tfrex.torch.Loader(dataset, device="cuda")
