"""Compiles the kernels. Everything else about the package is in pyproject.toml."""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

if sys.byteorder != "little":
    raise SystemExit("tfrex's kernels need a little-endian machine.")

KERNELS = Path("src/tfrex/kernels")
NOT_COMPILED = {"__init__", "symbols"} | (set() if os.name == "posix" else {"random_access_reader", "range_reader"})
# These come after CFLAGS and would override it, but a sanitizer's reports need their line numbers.
TUNING = ["-O3", "-g0"] if os.name == "posix" and "-fsanitize" not in os.environ.get("CFLAGS", "") else []
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION")]
if sys.platform == "darwin":
    MACROS.append(("st_mtim", "st_mtimespec"))

extensions = [
    Extension(
        ".".join(source.relative_to("src").with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[(KERNELS / "framing").as_posix(), (KERNELS / "image").as_posix(), numpy.get_include()],
        depends=[header.as_posix() for header in (KERNELS / "framing/crc32c.h", *source.parent.glob("*.h"))],
        define_macros=MACROS,
        extra_compile_args=TUNING,
    )
    for source in sorted(KERNELS.rglob("*.py"))
    if source.stem not in NOT_COMPILED
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build",
        include_path=["src"],
        # Pickling a kernel object would copy raw addresses.
        # Module state is written only during import. Kernel objects are immutable, owned by one thread, or locked.
        compiler_directives={
            "language_level": 3,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
