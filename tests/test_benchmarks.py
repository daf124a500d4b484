"""The benchmark code that updates the documentation and estimates the serial share."""

import sys
import time

import pytest

from benchmarks import chart, publish, serial_share, tables

PAGE = """\
| Job | Peer | tiny | gzip |
| --- | --- | --- | --- |
| Rows | other | 10 (1x) | 20 (2x) |

Measured on 2020-01-01: old machine.
"""
NEW_CELL = publish.Cell("30 (3x)", "2021-01-01: new machine")


def test_update_page_replaces_results_and_conditions():
    page = publish.update_page(PAGE, {("Rows", "tiny"): NEW_CELL, ("Rows", "gzip"): NEW_CELL}, {})
    assert page.endswith("| Rows | other | 30 (3x) | 30 (3x) |\n\nMeasured on 2021-01-01: new machine.\n")


def test_update_page_keeps_the_conditions_of_results_that_it_does_not_replace():
    page = publish.update_page(PAGE, {("Rows", "tiny"): NEW_CELL}, {})
    assert page.endswith("| 30 (3x) | 20 (2x) |\n\nMeasured on 2020-01-01: old machine; 2021-01-01: new machine.\n")


def test_every_result_on_the_page_names_a_benchmark_table():
    titles = {table.title for suite in tables.list_suites() for table in tables.load_suite(suite)}
    results = publish.TABLE_PATTERN.findall(publish.PAGE_PATH.read_text())
    names = [line.split(" | ")[0].removeprefix("| ") for table, _ in results for line in table.splitlines()[2:]]
    assert names
    assert [name for name in names if name not in titles and name.partition(": ")[0] not in titles] == []


def test_chart_matches_the_page():
    assert publish.CHART_PATH.read_text() == chart.render_chart(publish.PAGE_PATH.read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="the GIL is sampled through /proc")
@pytest.mark.parametrize(("job", "expected"), [(lambda: sum(range(10**7)), 1), (lambda: time.sleep(0.2), 0)])
def test_gil_share_distinguishes_computing_from_sleeping(job, expected):
    assert round(serial_share.measure_gil_share(job)) == expected
