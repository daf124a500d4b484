import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import list_corpus_files

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# The AWS clients must use these dummy credentials, and never search for real ones.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    os.environ["TFREX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Return an empty cache directory that only this test uses."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TFREX_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def corpus():
    """Return the entries of the corpus manifest, each with its file's path in `location`."""
    return list_corpus_files() or pytest.skip("set TFREX_CORPUS to the directory of real files")
