"""Runs the examples of each page in order, in one process and an empty directory.

`python` blocks run as they are, `pycon` blocks as doctests, and the `$` lines of `console` blocks in a shell. A block
after a `<!-- not run here: why -->` line is skipped.
"""

import os
import pkgutil
import re
import sys
from itertools import chain
from pathlib import Path

import pytest

import tfrex
from tests.support import ROOT, import_optional_dependency, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_CODE_BLOCK = re.compile(r"(<!-- not run here: .*-->\n+)?^```(python|pycon|console)\n((?:.*\n)*?)```$", re.MULTILINE)
_FRAMEWORK_IMPORT = re.compile(
    r"(?:import|from) (tensorflow_datasets|tensorflow|grain|lightning|accelerate|transformers|keras)\b"
    r"|\b(torch)\.|import (torch)\b"
)
_RUNNER = """
import doctest, subprocess, sys
namespace = {"__name__": "__main__"}
for language, code in zip(sys.argv[1::2], sys.argv[2::2]):
    if language == "python":
        exec(code, namespace)
    elif language == "pycon":
        test = doctest.DocTestParser().get_doctest(code, namespace, "page", None, 0)
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        assert not runner.run(test, out=sys.stderr.write, clear_globs=False).failed
        namespace = test.globs
    else:
        for line in code.splitlines():
            if line.startswith("$ "):
                subprocess.run(line[2:], shell=True, check=True)
"""


def _collect_examples():
    for page in PAGES:
        blocks = [(language, code) for skipped, language, code in _CODE_BLOCK.findall(page.read_text()) if not skipped]
        frameworks = {name for _, code in blocks for names in _FRAMEWORK_IMPORT.findall(code) for name in names if name}
        if blocks:
            yield pytest.param(blocks, frameworks, id=page.name, marks=[pytest.mark.partner] if frameworks else [])


@pytest.mark.parametrize(("blocks", "frameworks"), list(_collect_examples()))
def test_examples_run(blocks, frameworks, tmp_path):
    for name in frameworks:
        import_optional_dependency(name)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run_python(_RUNNER, *chain.from_iterable(blocks), cwd=tmp_path, env={**os.environ, "PATH": path})


def test_api_reference_lists_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    methods = [name for name in dir(tfrex.Dataset) if not name.startswith("_")]
    assert {*tfrex.__all__, *tfrex.io.__all__, *tfrex.train.__all__, *methods} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", _CODE_BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("heading", ["Reading", "Writing"])
def test_names_in_call_path_exist(heading):
    section = (ROOT / "docs/architecture.md").read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    names = re.findall(r"`([\w.]+:[\w.]+)`", section)
    assert names
    for name in names:
        pkgutil.resolve_name(f"tfrex.{name}")
