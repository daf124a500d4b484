"""The command line. Tables go to stdout and progress to stderr; the exit status is 1 if a candidate failed."""

import argparse
import sys

from benchmarks import report, tables
from benchmarks.runner import BenchmarkRun

_QUICK_SCALE = 1 / 8


def main() -> int:
    suite_names = tables.list_suites()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure tfrex against its peers.")
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suite_names)} (default: all)")
    parser.add_argument("--workload", nargs="+", action="extend", metavar="NAME", help="run only these workloads")
    parser.add_argument("--only", choices=["tfrex"], help="reuse the peers' last saved results")
    parser.add_argument("--scale", type=float, default=1.0, metavar="X", help="multiply the record counts by X")
    parser.add_argument("--quick", action="store_true", help="an eighth of the records, untuned peers, nothing saved")
    parser.add_argument("--variant", type=int, default=0, metavar="N", help="other feature names, sizes and key orders")
    args = parser.parse_args()
    if args.scale <= 0 or args.variant < 0:
        parser.error("--scale must be positive, and --variant must not be negative")
    if unknown := set(args.suites) - set(suite_names):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(suite_names)}")
    selected_tables = [
        (suite, index, table)
        for suite in args.suites or suite_names
        for index, table in enumerate(tables.load_suite(suite))
    ]
    workload_names = {workload.name for *_, table in selected_tables for workload in table.workloads}
    if unknown := set(args.workload or ()) - workload_names:
        parser.error(f"no workload named {', '.join(sorted(unknown))}; choose from {', '.join(sorted(workload_names))}")

    scale = args.scale * (_QUICK_SCALE if args.quick else 1)
    run = BenchmarkRun(args.workload, scale, args.variant, bool(args.only), args.quick, report.describe_machine())
    measured = [
        (table, results) for suite, index, table in selected_tables if (results := run.measure_table(suite, index))
    ]
    sections = [report.format_section(table, results) for table, results in measured]
    print(report.format_header(run, (results for _, results in measured)), *sections, sep="\n\n")
    return int(any("error" in result for result in run.measured.values()))


if __name__ == "__main__":
    sys.exit(main())
