import pytest

from tests.faults.subprocess_helpers import find_leaks


@pytest.fixture(autouse=True)
def _assert_no_leaks(tmp_path):
    leaks_before = find_leaks(tmp_path)
    yield
    assert find_leaks(tmp_path) == leaks_before
