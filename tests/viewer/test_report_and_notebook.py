import base64
import io
import os

import pytest
from PIL import Image

import tfrex
from tests.support import build_frames, list_corpus_files, save_records, serialize_example
from tests.viewer.samples import MARKUP, Page, make_detection_record, make_markup_records, picture
from tfrex.viewer import save_report


def render_report(source, directory):
    save_report(source, directory / "report.html")
    return Page((directory / "report.html").read_text())


def render_notebook(dataset):
    return Page(dataset._repr_html_())


def test_a_report_embeds_thumbnails_and_has_no_external_links(tmp_path):
    large = picture("blue", (3000, 2000), "jpeg", comment=b"where it was taken")
    images = [large, picture(1000, mode="I;16"), picture(mode="LA"), picture(kind="gif"), picture()[:60]]
    tfrex.write(tmp_path / "data", [make_detection_record(image=image) for image in images])
    page = render_report(tmp_path / "data", tmp_path)
    assert all(link.startswith("#") for _, attributes in page.elements if (link := attributes.get("href")))
    copies = [base64.b64decode(source.split(",")[1]) for source in page.find_attributes("img", "src") if source]
    assert len(copies) == 9 and not any(b"where it was taken" in copy for copy in copies)
    first = Image.open(io.BytesIO(copies[0]))
    assert first.size == (240, 160) and first.getpixel((9, 9))[2] > 250


def test_a_report_and_the_notebook_html_keep_markup_as_text(tmp_path):
    path = save_records(tmp_path / MARKUP.replace("/", ""), make_markup_records())
    for page, scripts in ((render_report(path, tmp_path), 1), (render_notebook(tfrex.open(path)), 0)):
        page.assert_inert(scripts)
        assert MARKUP in page.text


def test_no_report_is_made_of_a_file_that_is_no_tfrecord(tmp_path):
    with pytest.raises(tfrex.CorruptRecordError, match="Git LFS"):
        render_report(io.BytesIO(b"version https://git-lfs.github.com/spec/v1\n"), tmp_path)
    assert not os.listdir(tmp_path)


class CountingStream(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        self.bytes_read += len(data := super().read(size))
        return data


@pytest.mark.parametrize("select", [lambda ds: ds, lambda ds: ds[5:], lambda ds: ds.shard(2, 1)])
def test_the_notebook_html_does_not_scan_the_source(select):
    stream = CountingStream(build_frames(serialize_example(x=[1.5])) * 300_000)
    assert "tfrex.Dataset" in render_notebook(select(tfrex.open(stream))).text
    assert stream.bytes_read < 100_000


def test_the_notebook_html_shows_the_dataset_as_it_was_opened(tmp_path):
    path = save_records(
        tmp_path / "data", [serialize_example(x=[i], y=[b"why"], image=[picture()]) for i in range(100, 110)]
    )
    page = render_notebook(tfrex.open(path))
    assert (
        "x int64" in page.text
        and "100 to 109 100 101 102" in page.text
        and len(page.find_attributes("img", "src")) == 3
    )
    assert "why" not in render_notebook(tfrex.open(path, columns=["x"])).text
    declared = tfrex.open(path, schema={"renamed": tfrex.Field("uint8", key="x")})
    assert "renamed Field('uint8', key='x')" in render_notebook(declared).text
    assert len(declared) == 10
    text = render_notebook(declared[7:]).text
    assert "3 rows" in text and text.endswith("107 108 109")


def test_the_notebook_html_leaves_a_pipe_unread():
    reader, writer = os.pipe()
    os.write(writer, build_frames(serialize_example(x=[1])))
    os.close(writer)
    with open(reader, "rb") as pipe:
        dataset = tfrex.open(pipe)
        assert "only once" in render_notebook(dataset).text
        assert list(dataset) == [{"x": 1}]


def test_the_notebook_html_reports_corruption_without_calling_on_corrupt():
    gaps = []
    dataset = tfrex.open(
        io.BytesIO(build_frames(serialize_example(x=[5]), serialize_example(x=[6]))[:-1]), on_corrupt=gaps.append
    )
    assert "truncated" in render_notebook(dataset).text and not gaps
    assert (list(dataset), len(gaps)) == ([{"x": 5}], 1)


def test_the_notebook_html_of_steps(tmp_path):
    steps = [{"reward": 1.0, "is_first": step == 0} for step in range(3)]
    tfrex.write_tfds(tmp_path / "robot/1.0.0", {"train": [{"steps": steps}]})
    episodes = tfrex.open(tmp_path / "robot/1.0.0")
    assert "[1.0, 1.0, 1.0]" in render_notebook(episodes).text
    assert "reward Field(" in render_notebook(episodes.steps()).text


@pytest.mark.parametrize("entry", [e for e in list_corpus_files() if e["records"]], ids=lambda entry: entry["file"])
def test_real_files(entry, tmp_path):
    assert f"Records {entry['records']:,} " in render_report(entry["location"], tmp_path).text
    assert "row 0" in render_notebook(tfrex.open(entry["location"])).text
