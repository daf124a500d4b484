"""Runs Python on a copy of tfrex that is built with the sanitizers: `python -m fuzz.sanitized -m pytest`.

The copy is in .fuzz/, so the checkout's own kernels are not modified.
"""

import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORK_DIRECTORY = ROOT / ".fuzz"
BUILD_DIRECTORY = WORK_DIRECTORY / "build"
_FLAGS = "-O1 -gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"


def build_package() -> None:
    """Update the copy, and recompile the kernels that changed."""
    sources = [Path(name) for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE")]
    sources += _list_package_files(ROOT)
    for stale in set(_list_package_files(BUILD_DIRECTORY)) - set(sources):
        (BUILD_DIRECTORY / stale).unlink()
    for source in sources:
        if not (BUILD_DIRECTORY / source).exists() or not filecmp.cmp(
            ROOT / source, BUILD_DIRECTORY / source, shallow=False
        ):
            (BUILD_DIRECTORY / source).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / source, BUILD_DIRECTORY / source)
    compiler = {"CC": "clang", "LDSHARED": "clang -shared", "CFLAGS": _FLAGS}
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=BUILD_DIRECTORY, env=os.environ | compiler, check=True)


def get_environment() -> dict[str, str]:
    """Return the environment variables for a Python process that imports the sanitized copy."""
    import atheris

    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(BUILD_DIRECTORY / "src"), str(ROOT)]),
        # Python itself links to neither. Without the second, the first C++ exception in Arrow aborts the process.
        "LD_PRELOAD": f"{Path(atheris.path(), 'asan_with_fuzzer.so')} libstdc++.so.6",
        # Python never frees some of its memory, and tfrex must raise an error when an allocation fails.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:quarantine_size_mb=64",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        # An overrun that stays inside an allocator's own pool would not be detected.
        "PYTHONMALLOC": "malloc",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "TFREX_SANITIZED": "1",
    }


def _list_package_files(root: Path) -> list[Path]:
    files = (path for path in (root / "src/tfrex").rglob("*") if path.is_file())
    return [path.relative_to(root) for path in files if path.suffix not in (".so", ".pyc")]


if __name__ == "__main__":
    build_package()
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], get_environment())
