"""What S3 is asked, and what happens when it refuses."""

import functools
import http.server
import socket
import threading

import fsspec
import numpy as np
import pytest

import tfrex
from tests.cluster.manual import find_skipped_blocks
from tests.support import save_records, serialize_example

pytestmark = pytest.mark.partner

RECORD = 100_000


def make_blobs(count):
    data = np.random.default_rng(0).bytes(RECORD)
    return {"n": np.arange(count), "data": [data] * count}


def test_a_scan_makes_a_few_large_requests_and_a_row_makes_one(s3):
    s3.write("t", make_blobs(640))
    size = s3.fs.size(f"{s3.name}/t")
    s3.requests()
    assert sum(1 for _ in tfrex.read_records(f"{s3.url}/t", storage_options=s3.options)) == 640
    requests = s3.requests()
    assert len(requests) <= 16
    assert sum(request.size for request in requests if request.range) == size

    dataset = s3.open("t")
    assert dataset[-1]["n"] == 639
    s3.requests()
    for row in (500, 3, 77):
        assert dataset[row]["n"] == row
        (request,) = s3.requests()
        assert request.method == "GET" and RECORD < request.size < RECORD + 100
    assert [row["n"] for row in dataset[[301, 10, 300, 600, 302, 12]]] == [301, 10, 300, 600, 302, 12]
    assert len(s3.requests()) == 3  # Neighbours share a request.


def test_requests_overlap(s3):
    s3.write("t", make_blobs(200), shards=4)
    dataset = s3.open("t@4")
    assert dataset[-1]["n"] == 199
    for rows in ([0, 20, 40], [0, 60, 110, 160]):  # In one object, and in several.
        first = 1 if rows[-1] > 50 else 0
        together, start = threading.Barrier(3, timeout=10), len(s3.server.requests) + first
        s3.server.refuses = lambda request: len(s3.server.requests) > start and together.wait() < 0  # noqa: B023
        assert [row["n"] for row in dataset[rows]] == rows


@pytest.mark.parametrize(("compression", "times", "max_requests"), [("none", 1.01, 30), ("gzip", 2, 90)])
def test_a_shuffled_epoch_downloads_little_more_than_the_data(s3, compression, times, max_requests):
    rng = np.random.default_rng(0)
    s3.write("t", {"n": np.arange(240), "data": [rng.bytes(RECORD) for _ in range(240)]}, compression=compression)
    loader = tfrex.Loader(s3.open("t"), batch_size=16)
    s3.requests()
    assert sorted(n for batch in loader for n in batch["n"]) == list(range(240))
    requests = s3.requests()
    assert sum(request.size for request in requests) < times * 240 * RECORD
    assert len(requests) <= max_requests


def test_readers_that_start_at_once_share_the_way_into_a_compressed_object(s3):
    rng = np.random.default_rng(0)
    rows = {"n": np.arange(240), "data": [rng.bytes(RECORD) for _ in range(240)]}
    s3.write("t", rows, compression="gzip", sidecar=True)  # So no scan has left seek points.
    loader = tfrex.Loader(s3.open("t", schema={"n": "int64"}), batch_size=16)
    s3.requests()
    assert sorted(n for batch in loader for n in batch["n"]) == list(range(240))
    assert sum(request.size for request in s3.requests()) < 3 * 240 * RECORD


def test_sidecars_and_the_cache_save_the_scan(s3, cache):
    s3.write("d/t", make_blobs(120), shards=2, sidecar=True)
    for path in cache.iterdir():
        path.unlink()
    s3.requests()
    assert (len(dataset := s3.open("d")), list(dataset.schema)) == (120, ["data", "n"])
    assert sum(request.size for request in s3.requests() if request.range) < 12 * RECORD
    assert (len(dataset := s3.open("d")), list(dataset.schema)) == (120, ["data", "n"])
    assert not [request for request in s3.requests() if request.range]


def test_opening_many_objects_asks_about_none_of_them(s3):
    s3.fs.pipe({f"{s3.name}/d/{index}": b"" for index in range(40)})
    s3.requests()
    s3.open("d")
    assert len(s3.requests()) < 15


def test_a_directory_made_in_a_console(s3):
    s3.fs.call_s3("put_object", Bucket=s3.name, Key="d/", Body=b"")
    s3.write("d/d", {"n": [4]})
    assert [s3.open(source).to_arrow()["n"].to_pylist() for source in ("d", "d/*")] == [[4], [4]]


def test_a_broken_answer_is_asked_for_again(s3, monkeypatch):
    s3.write("t", make_blobs(3))
    app, cut = s3.server._app, []

    def truncate_once(environ, start_response):
        body = b"".join(app(environ, start_response))
        if "HTTP_RANGE" in environ and not cut:
            cut.append(True)
            yield body[:1000]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body

    monkeypatch.setattr(s3.server, "_app", truncate_once)
    assert len(list(tfrex.read_records(f"{s3.url}/t", storage_options=s3.options))) == 3
    assert cut


def test_a_denied_read_is_not_corruption(s3):
    s3.write("t", make_blobs(30))
    s3.server.refuses = lambda request: request.range is not None and not request.range.startswith("bytes=0-")
    with pytest.raises(PermissionError):
        list(tfrex.read_records(f"{s3.url}/t", on_corrupt="skip", storage_options=s3.options))


@pytest.mark.parametrize(
    "refuses",
    [
        lambda request: request.method == "PUT" and not request.copies,
        lambda request: request.copies and request.path.endswith("t-00001-of-00003"),
        lambda request: request.copies and request.copies.endswith("t-00001-of-00002"),
        lambda request: request.method == "DELETE" and request.path.endswith("/t-00001-of-00002"),
    ],
    ids=["upload", "copy in", "copy aside", "delete"],
)
def test_a_denied_step_of_a_write_leaves_the_older_set(s3, refuses):
    s3.write("t", {"n": [1, 2]}, shards=2)
    before = s3.contents()
    s3.server.refuses = refuses
    with pytest.raises(PermissionError):
        s3.write("t", {"n": [3, 4, 5]}, shards=3, overwrite=True)
    assert s3.contents() == before


@pytest.mark.parametrize("fault", ["source", "completion"])
def test_a_failed_large_write_leaves_no_upload(s3, fault):
    def rows():
        yield from [{"data": bytes(1 << 20)}] * 12
        if fault == "source":
            raise PermissionError

    s3.server.refuses = lambda request: request.method == "POST" and "uploadId" in request.query
    s3.requests()
    with pytest.raises(PermissionError):
        tfrex.write(f"{s3.url}/t", rows(), storage_options={**s3.options, "default_block_size": 5 << 20})
    assert any("partNumber" in request.query for request in s3.requests())
    assert not s3.contents() and not s3.fs.list_multipart_uploads(s3.name)


class SignedUrlHandler(http.server.SimpleHTTPRequestHandler):
    """Forbids what it does not have, as behind a signed URL. Like its base class, it ignores ranges."""

    def send_error(self, *arguments):
        super().send_error(403)


def test_a_plain_web_server(tmp_path):
    save_records(tmp_path / "small", [serialize_example(n=[1])])
    tfrex.write(tmp_path / "large", make_blobs(20))
    handler = functools.partial(SignedUrlHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert len(tfrex.open(f"{url}/small", message=bytes)) == 1
            assert tfrex.open(f"{url}/small").to_arrow().to_pylist() == [{"n": 1}]
            with pytest.raises(OSError, match="ignores ranges"):
                tfrex.open(f"{url}/large").to_arrow()
        finally:
            server.shutdown()


def test_the_manual(server):
    names = {}
    with_server = {"s3": server.options}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fsspec.config, "conf", with_server)
        fsspec.filesystem("s3").mkdir("my-bucket")
        for block in find_skipped_blocks("object-storage.md", "S3"):
            exec(block.replace("http://127.0.0.1:9000", server.options["endpoint_url"]), names)
    assert len(names["ds"]) == 1000
