import pytest
from PIL import Image

from tests.support import ROOT, import_optional_dependency, run_python
from tfrex.convert import convert


@pytest.mark.partner
def test_imagenet_example_learns_to_separate_colors(tmp_path):
    import_optional_dependency("torch")
    for color in ("red", "blue"):
        (tmp_path / "photos" / color).mkdir(parents=True)
        for index in range(8):
            Image.new("RGB", (300 + index, 260), color).save(tmp_path / "photos" / color / f"{index}.jpg")
    convert(tmp_path / "photos", path := tmp_path / "photos.tfrecord")
    script = (ROOT / "examples/train_imagenet.py").read_text()
    assert run_python(script, path, path, "--epochs", 3, "--batch-size", 4).endswith("epoch 2: accuracy 1.000\n")
