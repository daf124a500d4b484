"""Installs the last commit as users would, outside the checkout, and runs smoke_test.py with each installation.

Each installation compiles the kernels, so by default each install method is tested on one Python version.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from itertools import cycle, product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSIONS = ["3.11", "3.12", "3.13", "3.14"]
INSTALL_METHODS = ["wheel", "sdist", "git"]
LOWEST_EXTRAS = ["pandas", "polars", "ray", "spark", "viewer"]
UV = [sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_command(*command: object, **options: object) -> str:
    """Return the command's output. If it fails, print the output and exit."""
    arguments = list(map(str, command))
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(arguments, text=True, **streams, **{"env": ENVIRONMENT, **options})
    if result.returncode:
        sys.exit(f"{result.stdout}\nCommand failed: {' '.join(arguments)}")
    return result.stdout


def find_python(version: str) -> str:
    """Return the interpreter from PATH. PYENV_VERSION makes a pyenv shim run an installed but inactive version."""
    environment = ENVIRONMENT | {"PYENV_VERSION": version}
    try:
        return run_command(f"python{version}", "-c", "import sys; print(sys.executable)", env=environment).strip()
    except FileNotFoundError:
        sys.exit(f"python{version} is not on the PATH; install it, or choose others with --python")


class PackageChecker:
    def __init__(self, directory: Path):
        self.directory, self.clone = directory, directory / "clone"
        run_command("git", "clone", ROOT, self.clone)
        self.project = tomllib.loads((self.clone / "pyproject.toml").read_text())
        run_command(*UV, "build", "--sdist", "--python", sys.executable, "--out-dir", directory, self.clone)
        (self.sdist,) = directory.glob("*.tar.gz")

    def check_install(self, method: str, version: str) -> None:
        python = self._create_environment(f"{method}-{version}", version)
        if method == "wheel":
            package = self._build_wheel(python)
        else:
            package = self.sdist if method == "sdist" else f"git+{self.clone.as_uri()}"
        self._run_pip(python, "install", "--no-compile", package)
        self._run_smoke_test(python, f"{method} on Python {version}")

    def check_lowest(self, version: str) -> None:
        """Build with the oldest tools that pyproject.toml allows, and run the tests with the oldest libraries."""
        builder, python = self._create_environment("builder", version), self._create_environment("lowest", version)
        install = [*UV, "pip", "install", "--resolution", "lowest-direct", "--python"]
        run_command(*install, builder, *self.project["build-system"]["requires"])
        project = self.project["project"]
        extras = [requirement for extra in LOWEST_EXTRAS for requirement in project["optional-dependencies"][extra]]
        run_command(
            *install, python, self._build_wheel(builder, "--no-build-isolation"), *project["dependencies"], *extras
        )
        self._run_smoke_test(python, f"lowest versions on Python {version}")
        constraints = self.directory / "lowest.txt"
        installed = run_command(*UV[:3], "pip", "freeze", "--python", python).splitlines()
        constraints.write_text("".join(f"{line}\n" for line in installed if "==" in line))
        run_command(*UV, "pip", "install", "--python", python, "--group", "test", "-c", constraints, cwd=self.clone)
        for selection in (["-n", "auto", "-m", "not partner"], ["tests/cluster/test_engines.py"]):
            output = run_command(python, "-m", "pytest", "-q", *selection, cwd=self.clone)
            print(f"ok: tests with the lowest versions ({output.splitlines()[-1]})", flush=True)

    def _create_environment(self, name: str, version: str) -> Path:
        run_command(find_python(version), "-m", "venv", "--without-pip", self.directory / name)
        return self.directory / name / ("bin/python" if os.name == "posix" else "Scripts/python.exe")

    def _run_pip(self, python: Path, *arguments: object) -> None:
        run_command(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=self.directory)

    def _build_wheel(self, python: Path, *options: str) -> Path:
        """Build a wheel from the sdist, as a release does, and check that it contains every file of the package."""
        output = python.parent.parent / "wheels"
        self._run_pip(python, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", output, *options, self.sdist)
        (wheel,) = output.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            if missing := set(run_command("git", "ls-files", cwd=self.clone / "src").split()) - set(archive.namelist()):
                sys.exit(f"The wheel is missing {', '.join(sorted(missing))}")
        return wheel

    def _run_smoke_test(self, python: Path, label: str) -> None:
        run_command(python, self.clone / "packaging/smoke_test.py", cwd=self.directory)
        print(f"ok: {label}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=VERSIONS, metavar="VERSION", help="oldest first")
    parser.add_argument("--all", action="store_true", help="test every install method on every Python version")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfrex-packages-") as directory:
        checker = PackageChecker(Path(directory))
        versions = arguments.python
        # Without --all, check_lowest covers the oldest version, and each other one gets one install method.
        pairs = product(INSTALL_METHODS, versions) if arguments.all else zip(cycle(INSTALL_METHODS), versions[1:])
        for method, version in pairs:
            checker.check_install(method, version)
        checker.check_lowest(versions[0])


if __name__ == "__main__":
    main()
