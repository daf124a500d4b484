"""The time from `import` to the first row."""

import subprocess
import sys

from benchmarks.environments import TENSORFLOW
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import TABULAR


def prepare_subprocess(code, *arguments):
    def run_pass():
        subprocess.run([sys.executable, "-c", code, *arguments], check=True)
        return 1

    return run_pass


def prepare_tfrex(workload):
    return prepare_subprocess("import sys, tfrex; next(iter(tfrex.read(sys.argv[1])))", workload.paths[0])


def prepare_tensorflow(workload):
    # `os._exit` excludes TensorFlow's slow shutdown from the time.
    return prepare_subprocess("import os, tensorflow; os._exit(0)")


TABLES = [
    Comparison(
        "Startup",
        "A new interpreter that imports tfrex and reads one row, against one that only imports TensorFlow.",
        targets={TABULAR: (10, None)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("import tensorflow", prepare_tensorflow, TENSORFLOW)],
        scales=[1],
        get_expected_count=lambda workload: 1,
        in_seconds=True,
    )
]
