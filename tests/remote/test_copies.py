"""Publishing on an object store: each copy is confirmed, and a failed overwrite loses nothing."""

import re
from contextlib import nullcontext

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.remote.conftest import Bucket
from tests.remote.http_server import RangeHandler, run_http_server
from tests.support import import_optional_dependency
from tfrex.storage.stores import find_store


def read_values(bucket):
    return [row["n"] for row in bucket.open("t")]


def test_incomplete_copy_restores_the_old_set(monkeypatch):
    bucket = Bucket("memory")
    bucket.write("t", {"n": [1, 2]}, shards=2, sidecar=True)
    expected, copy_file = bucket.contents(), MemoryFileSystem.cp_file

    def copy_staged_file_as_empty(self, source, target):
        return self.pipe_file(target, b"") if source.endswith(".tmp") else copy_file(self, source, target)

    monkeypatch.setattr(MemoryFileSystem, "cp_file", copy_staged_file_as_empty)
    with pytest.raises(OSError, match="is incomplete"):
        bucket.write("t", {"n": [3, 4]}, shards=2, overwrite=True)
    assert bucket.contents() == expected


@pytest.mark.partner
@pytest.mark.parametrize("operation", ["copy", "copy and delete"])
def test_failed_rollback_lists_the_steps_that_restore_the_old_set(s3, operation):
    s3.write("t", {"n": [1, 2, 3]}, shards=3)
    failed_copies = []

    def should_refuse(request):
        if request.copies and request.path.endswith("t-00001-of-00003"):
            failed_copies.append(request)
            return True
        return operation == "copy and delete" and request.method == "DELETE" and bool(failed_copies)

    s3.server.refuses = should_refuse
    with pytest.raises(OSError, match="so did its rollback") as exc_info:
        s3.write("t", {"n": [7, 8, 9]}, shards=3, overwrite=True)
    s3.server.refuses = lambda request: False
    for path in re.findall(r"delete (s3://[^\s;]+)", str(exc_info.value)):
        s3.fs.rm_file(path)
    for source, target in re.findall(r"rename (\S+) to (\S+-of-\d+)", str(exc_info.value)):
        s3.fs.cp_file(source, target)
    assert read_values(s3) == [1, 2, 3]


@pytest.mark.partner
def test_failed_cleanup_says_that_the_new_set_is_complete(s3):
    s3.write("t", {"n": [1, 2]}, shards=2)
    s3.server.refuses = lambda request: request.method == "DELETE" and request.path.endswith(".old")
    with pytest.raises(OSError, match=r"the new output is complete.*\.old"):
        s3.write("t", {"n": [3, 4]}, shards=2, overwrite=True)
    assert read_values(s3) == [3, 4]


class PendingCopyHandler(RangeHandler):
    """Azure's blob endpoint, where a copy stays pending for two polls and then has the server's `final_status`."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "100")
        self.send_header("x-ms-blob-type", "BlockBlob")
        if self.path.endswith("/target"):
            self.server.poll_count += 1
            self.send_header("x-ms-copy-status", "pending" if self.server.poll_count < 3 else self.server.final_status)
        self.end_headers()

    def do_PUT(self):
        self.send_response(202)
        self.send_header("x-ms-copy-status", "pending")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_DELETE(self):
        self.server.deletions.append((self.path.rpartition("/")[2], self.server.poll_count >= 3))
        self.do_PUT()


@pytest.mark.partner
@pytest.mark.parametrize(("final_status", "expected_deletion"), [("success", "source"), ("failed", "target")])
def test_azure_source_is_deleted_only_after_a_successful_copy(final_status, expected_deletion):
    import_optional_dependency("adlfs")
    with run_http_server(PendingCopyHandler) as server:
        server.final_status, server.poll_count, server.deletions = final_status, 0, []
        settings = f"AccountName=account;AccountKey=dGVzdA==;BlobEndpoint=http://{server.host}/account"
        store, _ = find_store("az://container/source", {"connection_string": settings})
        with nullcontext() if final_status == "success" else pytest.raises(OSError, match="reports 'failed'"):
            store.rename("container/source", "container/target")
    assert server.deletions == [(expected_deletion, True)]
