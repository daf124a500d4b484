"""The lazy imports of the `tfrex` package."""

import subprocess
import sys

import pytest

import tfrex


def test_import_loads_no_submodule_or_numpy():
    code = "import sys, tfrex; print([name for name in sys.modules if name.startswith(('tfrex.', 'numpy'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_star_import_exports_no_dtype_or_submodule():
    namespace = {}
    exec("from tfrex import *", namespace)
    assert {"open", "Field", "SchemaError"} <= namespace.keys()
    homes = {value.__module__ for name, value in namespace.items() if name != "__builtins__"}
    assert "tfrex.dtypes" not in homes
    assert not namespace.keys() & {"bool", "int64", "io", "torch"}


def test_submodules_load_on_attribute_access():
    code = "import tfrex; print(tfrex.tools.__name__, tfrex.io.__name__, tfrex.convert.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tfrex.tools tfrex.io tfrex.convert\n"


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="missing_name"):
        _ = tfrex.missing_name
