"""GCS, Azure and the Hugging Face Hub through their real clients. `test_clouds.py` runs these in isolation."""

import gzip
import io
import json
import multiprocessing
import subprocess
import sys
import uuid

import fsspec
import pytest

import tfrex
from benchmarks.libraries.local_cluster import is_isolated
from tests.remote.cloud_servers import run_azurite, run_gcs, run_hub
from tfrex.storage import retries
from tfrex.storage.stores import find_store

assert is_isolated(), "these clients look for credentials on the network"

IDS = list(range(200))
ROWS = [{"id": index, "data": bytes([index]) * 40_000} for index in IDS]
SCHEMA = {"id": "int64"}


def serialize_rows(rows):
    tfrex.write(stream := io.BytesIO(), rows)
    return stream.getvalue()


def get_ids(rows):
    return [row["id"] for row in rows]


@pytest.fixture(scope="module")
def gcs_server():
    with run_gcs() as server:
        yield server


@pytest.fixture
def gcs(gcs_server):
    gcs_server.can_list, gcs_server.bucket = True, uuid.uuid4().hex
    gcs_server.options = {"endpoint_url": f"http://{gcs_server.host}", "token": "anon", "project": "test"}
    gcs_server.client = fsspec.filesystem("gs", use_listings_cache=False, **gcs_server.options)
    gcs_server.client.mkdir(gcs_server.bucket)
    gcs_server.url = f"gs://{gcs_server.bucket}"
    return gcs_server


def test_gcs_round_trip_with_overwrite(gcs):
    for ids in (IDS[:5], IDS):
        tfrex.write(f"{gcs.url}/d/x", {"id": ids}, shards=3, sidecar=True, overwrite=True, storage_options=gcs.options)
    assert get_ids(tfrex.open(f"{gcs.url}/d", storage_options=gcs.options)) == IDS


def test_gcs_rows_cost_one_request_each(gcs):
    gcs.client.pipe_file(f"{gcs.bucket}/x", serialize_rows(ROWS))
    dataset = tfrex.open(f"{gcs.url}/x", SCHEMA, storage_options=gcs.options)
    assert len(dataset) == 200
    gcs.requests.clear()
    assert [dataset[index]["id"] for index in IDS[::20]] == IDS[::20]
    assert gcs.requests == ["download"] * 10


def test_gcs_metadata_edit_is_not_a_change_but_a_replacement_is(gcs):
    gcs.client.pipe_file(f"{gcs.bucket}/x", serialize_rows(ROWS[:2]))
    dataset = tfrex.open(f"{gcs.url}/x", SCHEMA, storage_options=gcs.options)
    gcs.client.setxattrs(f"{gcs.bucket}/x", owner="team")
    assert get_ids(dataset) == [0, 1]
    gcs.client.pipe_file(f"{gcs.bucket}/x", serialize_rows(ROWS[2:4]))
    with pytest.raises(tfrex.SourceError, match="has changed"):
        list(dataset)


@pytest.mark.parametrize(
    ("source", "options"), [("x-00000-of-00001", {}), ("x@1", {}), ("digits/1.0.0", {"split": "train"})]
)
def test_gcs_bucket_that_cannot_be_listed(gcs, source, options):
    tfrex.write(f"{gcs.url}/x", {"id": IDS}, shards=1, storage_options=gcs.options)
    tfrex.write_tfds(f"{gcs.url}/digits/1.0.0", {"train": {"id": IDS}}, storage_options=gcs.options)
    gcs.can_list = False
    assert get_ids(tfrex.open(f"{gcs.url}/{source}", storage_options=gcs.options, **options)) == IDS


def test_gcs_object_with_gzip_content_encoding(gcs):
    gcs.client.pipe_file(f"{gcs.bucket}/x", gzip.compress(serialize_rows(ROWS)))
    gcs.client.setxattrs(f"{gcs.bucket}/x", content_encoding="gzip")
    assert gcs.client.info(f"{gcs.bucket}/x")["contentEncoding"] == "gzip"
    dataset = tfrex.open(f"{gcs.url}/x", SCHEMA, storage_options=gcs.options)
    assert (get_ids(dataset), dataset[150]["id"]) == (IDS, 150)


def test_gcs_write_moves_objects_where_copying_is_refused(gcs, monkeypatch):
    def refuse_copy(*arguments, **options):
        raise NotImplementedError("zonal objects do not support rewrite")

    filesystem = find_store(gcs.url, gcs.options)[0].fs
    monkeypatch.setattr(filesystem, "cp_file", refuse_copy)
    tfrex.write(f"{gcs.url}/x", {"id": IDS}, shards=2, storage_options=gcs.options)
    assert get_ids(tfrex.open(f"{gcs.url}/x", storage_options=gcs.options)) == IDS


def test_gcs_forked_worker_reads_without_grpc(gcs):
    gcs.client.pipe_file(f"{gcs.bucket}/x", serialize_rows(ROWS[:3]))
    dataset = tfrex.open(f"{gcs.url}/x", SCHEMA, storage_options=gcs.options)
    assert len(dataset) == 3
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def read_in_child():
        results.put((get_ids(dataset), type(find_store(gcs.url, gcs.options)[0].fs).__module__))

    context.Process(target=read_in_child, daemon=True).start()
    assert results.get(timeout=60) == ([0, 1, 2], "gcsfs.core")


def test_command_takes_storage_options(gcs):
    gcs.client.pipe_file(f"{gcs.bucket}/x", serialize_rows(ROWS[:3]))
    options = [f"--storage-option={key}={value}" for key, value in {**gcs.options, "requests_timeout": 30}.items()]
    command = [sys.executable, "-m", "tfrex", "count", f"{gcs.url}/x", "--json", *options]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["records"] == 3


@pytest.fixture(scope="module")
def azure_options():
    with run_azurite("account") as connection_string:
        yield {"connection_string": connection_string}


def test_azure_urls_keep_their_account(azure_options):
    fsspec.filesystem("abfs", **azure_options).mkdir("container")
    url = "abfss://container@account.dfs.core.windows.net"
    for ids in (IDS[:5], IDS):
        result = tfrex.write(f"{url}/d/x", {"id": ids}, shards=2, overwrite=True, storage_options=azure_options)
    assert result.paths == [f"{url}/d/x-00000-of-00002", f"{url}/d/x-00001-of-00002"]
    assert all(path.startswith(f"{url}/d/.") for path in tfrex.write_index(f"{url}/d", storage_options=azure_options))
    dataset = tfrex.open(f"{url}/d", storage_options=azure_options)
    assert (get_ids(dataset), dataset[150]["id"]) == (IDS, 150)
    tfrex.write_tfds(f"{url}/digits/1.0.0", {"train": {"id": IDS}}, storage_options=azure_options)
    assert get_ids(tfrex.open(f"{url}/digits", storage_options=azure_options)) == IDS


@pytest.fixture
def hub(monkeypatch, cache):
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # The endpoint is on loopback.
    with run_hub() as server:
        server.files = {f"train/x-0000{n}-of-00002": serialize_rows(ROWS[100 * n : 100 * n + 100]) for n in range(2)}
        options = {"endpoint": f"http://{server.host}", "token": False}
        server.open_dataset = lambda: tfrex.open("hf://datasets/owner/data/train", SCHEMA, storage_options=options)
        yield server


def test_hub_rows_cost_no_api_call_and_only_their_bytes(hub):
    assert len(hub.open_dataset()) == 200
    hub.sent_bytes = 0
    dataset = hub.open_dataset()  # Its index is cached.
    hub.api_call_count = 0
    assert [dataset[index]["id"] for index in IDS[::20]] == IDS[::20]
    assert hub.api_call_count == 0
    assert hub.sent_bytes < 11 * 40_000


def test_hub_rate_limit_is_retried(hub):
    hub.failure_count = 2
    dataset = hub.open_dataset()
    hub.failure_count = 3
    assert get_ids(dataset) == IDS


def test_hub_replacement_is_detected(hub):
    dataset = hub.open_dataset()
    hub.files["train/x-00000-of-00002"] = serialize_rows(ROWS[99::-1])
    with pytest.raises(tfrex.SourceError, match="has changed"):
        list(dataset)
