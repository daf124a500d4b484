"""Credentials in a URL appear in nothing that tfrex prints, raises or stores."""

import subprocess
import sys
import traceback
import uuid

import pytest

import tfrex
from tests.support import build_frames, serialize_example
from tfrex import tools
from tfrex.errors import redact_credentials

SECRET = "hunter2"
RECORDS = build_frames(*(serialize_example(n=[index]) for index in range(3)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://h/a?X-Amz-Credential=k%2Fx&X-Amz-Signature=s", "https://h/a?***"),
        ("no match for https://h/a?id=7&sig=s; check it", "no match for https://h/a?id=7&***; check it"),
        ("url='https://h/a?token'", "url='https://h/a?***'"),
        ("https://token@h/a", "https://***@h/a"),
        ("zip://a::sftp://user:p@ss@h/a@4", "zip://a::sftp://user:***@h/a@4"),
        ("az://container/a?sv=1&sig=s", "az://container/a?***"),
        ("https://h/a?id=7&***", "https://h/a?id=7&***"),
    ],
)
def test_credentials_are_redacted(text, expected):
    assert redact_credentials(text) == expected


@pytest.mark.parametrize(
    "url", ["s3://b/a?versionId=3", "s3://b/part-?.gz", "s3://b/a@4", "abfss://container@account.net/a", "a?b=c"]
)
def test_url_without_credentials_is_unchanged(url):
    assert redact_credentials(url) == url


@pytest.fixture(params=["http://{host}/data?Signature={secret}", "http://user:{secret}@{host}/data"])
def url(request, http_server):
    http_server.files["/data"] = RECORDS, 1_000_000
    return request.param.format(host=http_server.host, secret=SECRET)


def test_tfds_directory_has_no_credentials_in_reports():
    url = f"memory://user:{SECRET}@{uuid.uuid4().hex}/numbers"
    tfrex.write_tfds(url, {"train": [{"n": 1}]})
    verdict = tools.verify(url)
    assert not verdict.problems and SECRET not in f"{tfrex.open(url)!r} {verdict}"


@pytest.mark.partner
def test_repr_and_cache_have_no_credentials(url, cache):
    dataset = tfrex.open(url)
    assert dataset[2] == {"n": 2}
    assert "/data" in repr(dataset) and SECRET not in repr(dataset)
    contents = [path.read_bytes() for path in cache.iterdir()]
    assert contents and not any(SECRET.encode() in content for content in contents)


@pytest.mark.partner
@pytest.mark.parametrize("fault", ["missing", "forbidden", "truncated"])
def test_traceback_has_no_credentials(url, http_server, fault):
    http_server.files = {} if fault == "missing" else {"/data": (RECORDS[:-1], 1_000_000)}
    http_server.range_status = 403 if fault == "forbidden" else None
    with pytest.raises((OSError, tfrex.TFRecordError)) as exc_info:
        list(tfrex.read_records(url))
    report = "".join(traceback.format_exception(exc_info.value)) + repr(exc_info.value)
    assert "/data" in report and SECRET not in report


@pytest.mark.partner
def test_gaps_and_warnings_have_no_credentials(url, http_server):
    http_server.files["/data"] = RECORDS[:-1], 1_000_000
    gaps = []
    list(tfrex.read_records(url, on_corrupt=gaps.append))
    with pytest.warns(tfrex.DataLossWarning) as caught:
        list(tfrex.read_records(url, on_corrupt="skip"))
    assert len(gaps) == 1 and SECRET not in f"{gaps} {caught[0].message}"


@pytest.mark.partner
@pytest.mark.parametrize(
    "command", ["head", "count --json", "schema", "stats --json", "verify --json", "index", "view --html page.html"]
)
@pytest.mark.parametrize("exists", [True, False])
def test_command_output_has_no_credentials(http_server, command, exists, tmp_path):
    http_server.files = {"/data": (RECORDS, 1_000_000)} if exists else {}
    url = f"http://user:{SECRET}@{http_server.host}/data?Signature={SECRET}"
    arguments = [sys.executable, "-m", "tfrex", *command.split(), url]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    output = result.stdout + result.stderr + "".join(path.read_text() for path in tmp_path.glob("*.html"))
    assert (result.returncode == 0) == (exists and command != "index"), output
    assert output and SECRET not in output
