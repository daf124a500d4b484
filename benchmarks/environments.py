"""The virtual environments that candidates run in, created with pip on first use."""

import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass

from benchmarks.paths import ENVIRONMENTS_DIRECTORY


class InstallError(Exception):
    """An environment could not be created."""


@dataclass(frozen=True)
class Environment:
    """A set of pip requirements. `TFREX_BENCH_<NAME>=/path/to/python` uses that interpreter instead."""

    name: str
    requirements: tuple[str, ...]

    @property
    def packages(self) -> list[str]:
        return [re.split(r"[^\w.-]", requirement)[0] for requirement in self.requirements]

    def get_python(self) -> str:
        """Return the interpreter, installing the requirements if this is their first use."""
        if self is CURRENT:
            return sys.executable
        if override := os.environ.get(f"TFREX_BENCH_{self.name.upper()}"):
            return override
        directory = ENVIRONMENTS_DIRECTORY / self.name
        if not _install(self):
            raise InstallError(f"could not be installed, see .bench/envs/{self.name}.log")
        return str(directory / _PYTHON)


CURRENT = Environment("tfrex", ("tfrex", "numpy", "pyarrow"))
TENSORFLOW = Environment("tensorflow", ("tensorflow-cpu==2.21.0",))
TFX_BSL = Environment("tfx_bsl", ("tfx-bsl==1.21.0",))
# `tfrecord` registers TensorFlow's protobuf names, so the two cannot be imported together.
TFRECORD = Environment("tfrecord", ("tfrecord==1.14.6", "tfrecord-lite==0.0.8", "torch==2.13.0"))
ARRAY_RECORD = Environment("array_record", ("array_record==0.10.0", "numpy"))
# torchvision needs a later torch than the tests use.
TORCHVISION = Environment("torchvision", ("torch==2.14.1", "torchvision==0.29.1"))

_PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"


@functools.cache  # A failed install is tried once per run, not once per suite.
def _install(environment: Environment) -> bool:
    directory = ENVIRONMENTS_DIRECTORY / environment.name
    marker_path = directory / "installed.txt"
    requirements_text = "\n".join(environment.requirements)
    if marker_path.exists() and marker_path.read_text() == requirements_text:
        return True
    print(f"installing {' '.join(environment.requirements)}", file=sys.stderr)
    ENVIRONMENTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(ENVIRONMENTS_DIRECTORY / f"{environment.name}.log", "w") as log:
        for command in (
            [sys.executable, "-m", "venv", "--clear", directory],
            [directory / _PYTHON, "-m", "pip", "install", "--no-compile", *environment.requirements],
        ):
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                return False
    marker_path.write_text(requirements_text)
    return True
