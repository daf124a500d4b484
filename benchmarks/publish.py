"""Update docs/performance.md and the README's chart from the latest saved results: `python -m benchmarks.publish`.

The page chooses what it shows. A row's first cell names a result: a table's title, or "title: label" for a measurement
of a `LimitChecks`. The workloads are either the column headers or, under a "Workload" header, the row's second cell.
Only results of variant 0 at `--scale` (default 1) are used, and a cell without a saved result keeps its text.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks import chart, report, tables
from benchmarks.paths import ROOT
from benchmarks.runner import get_result_key, load_saved_result

PAGE_PATH = ROOT / "docs" / "performance.md"
CHART_PATH = ROOT / "docs" / "images" / "speed.svg"
# A Markdown table, and the line after it that says when and where it was measured.
TABLE_PATTERN = re.compile(r"^((?:\|.*\n)+)\n((?:Measured on|Not measured).*)$", re.MULTILINE)


@dataclass(frozen=True)
class Cell:
    text: str
    conditions: str  # The date and the machine.


Cells = Mapping[tuple[str, str], Cell]  # By result name and workload name.


def load_saved_rows(scale: float) -> Iterator[tuple[tables.Table, str, dict[str, dict]]]:
    """Yield (table, workload name, results by candidate name) for every workload of every table."""
    for suite in tables.list_suites():
        for index, table in enumerate(tables.load_suite(suite)):
            for workload in tables.select_workloads(table, None, scale, variant=0):
                keys = {c.name: get_result_key(suite, index, c, workload) for c in table.candidates}
                yield table, workload.name, {name: load_saved_result(key) for name, key in keys.items()}


def update_page(page: str, cells: Cells, versions: Mapping[str, str]) -> str:
    """Return `page` with the given `cells` and package `versions`. Report the other result cells on stderr."""

    def update_table(match: re.Match[str]) -> str:
        header, separator, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in match[1].splitlines())
        conditions, stale_count = set(), 0
        for row in rows:
            workloads = {2: row[1]} if header[1] == "Workload" else dict(list(enumerate(header))[2:])
            for column, workload in workloads.items():
                if cell := cells.get((row[0], workload)):
                    row[column] = cell.text
                    conditions.add(cell.conditions)
                elif re.search(r"\d", row[column]):
                    print(f"no saved result for {row[0]} on {workload}; keeping {row[column]}", file=sys.stderr)
                    stale_count += 1
        if stale_count:
            conditions.update(match[2].removeprefix("Measured on ").removesuffix(".").split("; "))
        footer = f"Measured on {'; '.join(sorted(conditions))}." if conditions else match[2]
        return "\n".join([*(f"| {' | '.join(row)} |" for row in [header, separator, *rows]), "", footer])

    def update_version(match: re.Match[str]) -> str:
        return f"`{match[1]}=={versions.get(match[1], match[2])}`"

    return re.sub(r"`([\w-]+)==([^`]+)`", update_version, TABLE_PATTERN.sub(update_table, page))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description="Update docs/performance.md.")
    parser.add_argument("--scale", type=float, default=1.0, metavar="X", help="use the results of runs at this scale")
    cells, versions = {}, {}
    for table, workload, row in load_saved_rows(parser.parse_args().scale):
        if saved_results := [result for result in row.values() if "saved" in result]:
            conditions = f"{saved_results[0]['saved'].split()[0]}: {saved_results[0]['machine']}"
            cells |= {(name, workload): Cell(text, conditions) for name, text in report.summarize_row(table, row)}
        for result in saved_results:
            versions |= {name: version for name, version in result.get("versions", {}).items() if version != "unknown"}
    page = update_page(PAGE_PATH.read_text(), cells, versions)
    PAGE_PATH.write_text(page)
    CHART_PATH.write_text(chart.render_chart(page))


if __name__ == "__main__":
    main()
