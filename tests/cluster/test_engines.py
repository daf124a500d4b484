"""Runs the cases for a real Ray and a real Spark, each in one session inside a loopback-only network namespace."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.libraries import local_cluster
from tests.support import ROOT


@pytest.mark.partner
@pytest.mark.parametrize(("package", "cases"), [("ray", "ray_cases.py"), ("pyspark", "spark_cases.py")])
def test_engine(package, cases):
    skip_or_fail = pytest.fail if os.environ.get("TFREX_REQUIRE_PARTNERS") else pytest.skip
    if importlib.util.find_spec(package) is None:  # Importing Ray here would come before its settings.
        skip_or_fail(f"{package} is not installed")
    try:
        command = local_cluster.wrap_in_namespace(
            [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name(cases))]
        )
    except local_cluster.NotIsolatedError as error:
        skip_or_fail(f"{package} was not started: it {error}")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]


@pytest.mark.parametrize("start", [local_cluster.start_ray, local_cluster.start_spark])
def test_nothing_starts_outside_the_namespace(start, tmp_path, monkeypatch):
    monkeypatch.setattr(local_cluster, "is_isolated", lambda: False)
    for package in ("ray", "pyspark"):  # So that not even a broken guard could start one.
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(local_cluster.NotIsolatedError):
        start(tmp_path, 1)
