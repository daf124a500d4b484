"""Runs the cases for GCS, Azure and the Hugging Face Hub inside a loopback-only network namespace."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.libraries import local_cluster
from tests.support import ROOT


@pytest.mark.partner
def test_cloud_clients():
    skip_or_fail = pytest.fail if os.environ.get("TFREX_REQUIRE_PARTNERS") else pytest.skip
    if not all(map(importlib.util.find_spec, ["adlfs", "gcsfs", "gcp_storage_emulator", "huggingface_hub"])):
        skip_or_fail("the cloud clients are not installed")
    try:
        cases = str(Path(__file__).with_name("cloud_cases.py"))
        command = local_cluster.wrap_in_namespace([sys.executable, "-m", "pytest", "-q", cases])
    except local_cluster.NotIsolatedError as error:
        skip_or_fail(f"the cloud clients were not started: the test {error}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
