import re

from tests.support import ROOT


def find_skipped_blocks(page, need):
    """The Python blocks of a page that tests/test_docs.py leaves out because they need this."""
    pattern = rf"<!-- not run here: [^\n]*{need}[^\n]*-->\n+```python\n(.*?)^```"
    blocks = re.findall(pattern, (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


def get_first_block(page):
    """The one that makes the page's data."""
    return re.search(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)[1]
