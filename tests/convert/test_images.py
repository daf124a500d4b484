import io

import pytest
from PIL import Image

from tests.convert.helpers import read_rows
from tests.support import save_records, serialize_example
from tfrex import CorruptRecordError
from tfrex.convert import ConvertError, convert


def encode_image(shade, kind="PNG"):
    Image.new("L", (2, 2), shade).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


IMAGES = {"cat/_DSC1.JPG": encode_image(1, "JPEG"), "cat/old/b.png": encode_image(2), "犬/a.png": encode_image(3)}


def test_a_directory_goes_in_and_comes_out_the_same(tmp_path):
    source = write_files(tmp_path / "in", IMAGES | {"cat/._a.png": b"x", ".cache/c.png": b"x", "labels.csv": b"a"})
    result = convert(source, tmp_path / "data")
    assert read_rows(tmp_path / "data") == [
        {"image": data, "filename": name.encode(), "label": label, "class_name": name.split("/")[0].encode()}
        for (name, data), label in zip(IMAGES.items(), [0, 0, 1], strict=True)
    ]
    assert "'labels.csv'" in result.notes[-1]
    convert(tmp_path / "data", f"{tmp_path}/out/")
    assert read_files(tmp_path / "out") == IMAGES


def test_a_file_that_is_no_image_is_named(tmp_path):
    with pytest.raises(ConvertError, match=r"bad.jpg: it is not an image"):
        convert(write_files(tmp_path / "in", IMAGES | {"cat/bad.jpg": b"<html>"}), tmp_path / "data")


def test_names_from_data_stay_inside_and_overwrite_nothing(tmp_path):
    names = ["..", ".", "../x", f"{tmp_path}/x", "..\\x", "C:x", "a/../../x.png", "a\0b", "\x1b[2J", "NUL", "a", "A"]
    names += ["a.png", ".bashrc", "run.py", "é" * 300, "", "a/b", "a_b", "a/", "a/..//..//"]
    pairs = [(class_name, name) for class_name in names for name in names]
    images = [encode_image(0) + str(number).encode() for number in range(len(pairs))]
    records = [
        serialize_example(image=[image], class_name=[class_name.encode()], filename=[name.encode()])
        for image, (class_name, name) in zip(images, pairs, strict=True)
    ]
    out = tmp_path / "1" / "2" / "out"
    convert(save_records(tmp_path / "in", records), out, dest_format="images")
    actual = read_files(out)
    assert sorted(actual.values()) == sorted(images)
    assert len(read_files(tmp_path)) == len(images) + 1
    assert all(name.endswith(".png") and name.isprintable() and "/." not in f"/{name}" for name in actual)
    assert len({name.split("/")[0].casefold() for name in actual if "/" in name}) == len(names) - 1


def test_any_layout_gives_its_images(tmp_path):
    a, b = encode_image(1), encode_image(2, "JPEG")
    records = [
        serialize_example(photo=[a], label=[7], kind=[b"k"]),
        serialize_example(left=[a], lists={"video": [[b], [b]]}),
        serialize_example(n=[1]),
    ]
    result = convert(save_records(tmp_path / "in", records), f"{tmp_path}/out/")
    steps = {"00000001-video-0000.jpg": b, "00000001-video-0001.jpg": b}
    assert read_files(tmp_path / "out") == {"7/00000000.png": a, "00000001-left.png": a, **steps}
    assert (result.records, result.skipped) == (2, 1)
    convert(tmp_path / "in", f"{tmp_path}/out/", label="kind", columns=["photo"], overwrite=True)
    assert read_files(tmp_path / "out") == {"k/00000000.png": a}


def test_a_directory_is_replaced_whole_and_only_if_it_holds_images(tmp_path):
    source, out = (
        save_records(tmp_path / "in", [serialize_example(image=[encode_image(9)])] * 2),
        write_files(tmp_path / "out", IMAGES),
    )
    with pytest.raises(FileExistsError):
        convert(source, f"{out}/")
    (tmp_path / "cut").write_bytes(source.read_bytes()[:-1])
    with pytest.raises(CorruptRecordError):
        convert(tmp_path / "cut", f"{out}/", overwrite=True)
    (out / "notes.txt").write_bytes(b"mine")
    with pytest.raises(ConvertError, match="more than images"):
        convert(source, f"{out}/", overwrite=True)
    with pytest.raises(ConvertError, match="its own input"):
        convert(source, f"{tmp_path}/", overwrite=True)
    assert read_files(out) == IMAGES | {"notes.txt": b"mine"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "in", "out"]
