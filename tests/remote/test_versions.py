"""A replaced object is never read as its previous version."""

import io
import time
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tfrex
from tests.remote.conftest import Bucket
from tests.support import build_frames
from tfrex import tools
from tfrex.storage import files
from tfrex.storage.versions import get_object_version

OLD, NEW = [b"old-1", b"old-2", b"old-3"], [b"new-1", b"new-2", b"new-3"]


@pytest.mark.partner
def test_http_replacement_is_detected_by_last_modified(http_server):
    http_server.files["/data"] = build_frames(*OLD), 1_000_000
    dataset = tfrex.open(f"http://{http_server.host}/data", message=bytes)
    assert dataset[0] == OLD[0]
    http_server.files["/data"] = build_frames(*NEW), 1_000_001
    with pytest.raises(tfrex.SourceError, match="has changed"):
        dataset[1]


@pytest.mark.partner
def test_http_replacement_right_after_a_read_is_detected(http_server):
    http_server.files["/data"] = build_frames(*OLD), time.time()
    dataset = tfrex.open(f"http://{http_server.host}/data", message=bytes)
    assert dataset[0] == OLD[0]
    http_server.files["/data"] = build_frames(*NEW), time.time()
    with pytest.raises(tfrex.SourceError, match="has changed"):
        dataset[1]


@pytest.mark.parametrize("key", ["blob_id", "generation", "etag", "ETag"])
def test_each_store_has_a_version_token(key):
    assert get_object_version(fsspec.AbstractFileSystem(), "data", {key: '"abc"', "mtime": 5}).token == "abc"


@pytest.mark.parametrize("layer", ["simplecache", "filecache"])
@pytest.mark.parametrize("replacement", [NEW, NEW * 2], ids=["same size", "larger"])
def test_caching_layer_returns_the_current_version(bucket, layer, replacement, tmp_path):
    url = f"{layer}::{bucket.url}/data"
    options = {layer: {"cache_storage": str(tmp_path / "copies")}, bucket.url.partition(":")[0]: bucket.options}
    for payloads in (OLD, replacement):
        bucket.save("data", payloads)
        assert list(tfrex.read_records(url, storage_options=options)) == payloads
    copies = [path.read_bytes() for path in (tmp_path / "copies").rglob("*") if path.is_file()]
    assert build_frames(*replacement) in copies and build_frames(*OLD) not in copies


@pytest.mark.parametrize("layer", ["simplecache", "filecache"])
def test_caching_layer_downloads_an_unchanged_object_once(layer, tmp_path, monkeypatch):
    bucket = Bucket("memory")
    bucket.save("data", OLD)
    url, options = f"{layer}::{bucket.url}/data", {"cache_storage": str(tmp_path / "copies")}
    assert list(tfrex.read_records(url, storage_options=options)) == OLD
    for method in ("_open", "cat_file", "get_file"):
        monkeypatch.setattr(MemoryFileSystem, method, lambda *args, **kwargs: pytest.fail("downloaded again"))
    assert list(tfrex.read_records(url, storage_options=options)) == OLD


def test_output_may_not_replace_its_cached_input():
    bucket = Bucket("memory")
    bucket.save("data", OLD)
    with pytest.raises(tfrex.TFRecordError, match="its own input"):
        tools.reshard(f"simplecache::{bucket.url}/data", f"{bucket.url}/data", shards=2, overwrite=True)


def test_cached_archive_is_the_current_version():
    bucket = Bucket("memory")
    for payloads in (OLD, NEW):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("data", build_frames(*payloads))
        bucket.fs.pipe_file(f"{bucket.name}/all.zip", buffer.getvalue())
        assert list(tfrex.read_records(f"zip://data::simplecache::{bucket.url}/all.zip")) == payloads


def test_sidecar_of_a_replaced_object_is_ignored(bucket):
    padding = bytes(300_000)  # No sample starts at the record that changes.
    bucket.save("data", [padding, b"", bytes(20_000), bytes(16), padding, padding])
    tfrex.write_index(f"{bucket.url}/data", storage_options=bucket.options)
    bucket.save("data", [padding, b"", bytes(20_000), b"", b"", padding, padding])
    assert len(bucket.open("data", message=bytes)) == 7


def test_a_new_inode_number_alone_is_not_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TIMESTAMP_TICK_NS", -(10**9))
    tfrex.write(tmp_path / "data", {"id": [0, 1, 2]}, shards=2)
    get_version = files._get_version
    with monkeypatch.context() as patch:  # As if a FUSE mount renumbered the inodes after the listing.
        patch.setattr(files, "_get_version", lambda status: (*get_version(status)[:2], status.st_ino + 1))
        dataset = tfrex.open(tmp_path / "data")
    assert [row["id"] for row in (*dataset, dataset[1], *dataset[[2, 0]])] == [0, 1, 2, 1, 2, 0]
