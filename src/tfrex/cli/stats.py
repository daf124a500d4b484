import math
from collections.abc import Collection
from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_DATA_LOSS
from tfrex.cli.printing import print_json, print_lines, print_message, print_table
from tfrex.errors import Gap
from tfrex.formatting.quantities import format_count, format_size, format_size_range
from tfrex.stats import formatting
from tfrex.stats.formatting import describe_type, format_number, format_share
from tfrex.stats.results import NumericSummary, Stats, ValueStats

_BARS = " ▁▂▃▄▅▆▇█"


def stats(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    columns: options.Columns = None,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Read only this many records.")] = None,
    top: Annotated[int, typer.Option("--top", min=0, help="How many of the most frequent values to show.")] = 5,
    skip_damage: Annotated[bool, typer.Option("--skip-damage", help="Skip corrupt data, and exit with 3.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show each feature's range, missing count, size, histogram and most frequent values.

    It takes one pass, in bounded memory.
    """
    gaps: list[Gap] = []
    result = tools.stats(
        options.get_complete_source(sources, read_options),
        columns=options.parse_columns(columns),
        limit=limit,
        top=top,
        on_corrupt=gaps.append if skip_damage else "raise",
        **read_options,
    )
    if as_json:
        print_json(result)
    else:
        _print_stats(result, result.records == limit)
    if result.more_features:
        print_message(f"tfrex: only the first {len(result.features):,} keys are counted; name others with --columns")
    for gap in gaps:
        print_message(f"tfrex: {gap.path}: skipped bytes {gap.start} to {gap.stop}: {gap.reason}")
    if gaps:
        raise typer.Exit(EXIT_DATA_LOSS)


def _print_stats(result: Stats, is_limited: bool) -> None:
    heading = f"{'The first ' * is_limited}{format_count(result.records, 'record')}, {format_size(result.nbytes)}"
    size_range = format_size_range(result.record_sizes.min, result.record_sizes.max)
    print_lines(f"{heading}, {size_range} each" if result.records > 1 else heading)
    numbers, strings, frequent = [], [], []
    for name, feature in result.features.items():
        totals = [format_share(feature.missing, feature.missing + feature.present), format_size(feature.nbytes)]
        if feature.values is None:
            numbers.append([name, describe_type(feature, None), *totals, *[""] * 6])
        for values in feature.kinds:
            unit = "step" if feature.steps else "record"
            share = f" in {format_count(values.lists, unit)}" if feature.other_kinds else ""
            row = [name, describe_type(feature, values) + share, *(totals if values is feature.values else ["", ""])]
            if values.sizes is not None:
                size_range = format_size_range(values.sizes.min, values.sizes.max)
                strings.append([*row, size_range, ", ".join(values.content), _format_histogram(values.sizes)])
            elif (summary := values.numbers) is not None:
                cells = map(format_number, (summary.min, summary.mean, summary.max, summary.nan, summary.infinite))
                numbers.append([*row, *cells, _format_histogram(summary)])
            frequent += _format_frequent_values(name, values)
    if (others := result.other_payloads) is not None and others.sizes is not None:
        predicate = "are not Examples" if others.count > 1 else "is not an Example"
        print_lines(
            f"{format_count(others.count, 'record')} {predicate} ({', '.join(others.content)}); `tfrex head` shows more"
        )
        frequent += _format_frequent_values("(payload)", others)
    fields = [
        [str(field.number), field.type, format_share(field.present, field.sampled)] for field in result.wire_fields
    ]
    _print_section(["protobuf field", "holds", "present"], fields, (0, 2))
    common = ["feature", "type", "missing", "stored"]
    _print_section([*common, "min", "mean", "max", "NaN", "inf", "histogram"], numbers, range(2, 9))
    _print_section([*common, "size of a value", "content", "histogram of sizes"], strings, (2, 3))
    _print_section(["feature", "distinct", "commonest values"], frequent, (1,))


def _print_section(header: list[str], rows: list[list[str]], right_aligned: Collection[int]) -> None:
    if rows:
        print_lines("")
        print_table(header, rows, right_aligned)


def _format_frequent_values(name: str, values: ValueStats) -> list[list[str]]:
    if not (informative := formatting.get_informative_values(values)):
        return []
    cells = [f"{formatting.format_top_value(top)} x{formatting.format_top_count(top)}" for top in informative]
    return [[name, "many" if values.distinct is None else f"{values.distinct:,}", ", ".join(cells)]]


def _format_histogram(summary: NumericSummary) -> str:
    counts = formatting.coarsen_histogram(summary.histogram, 14).counts
    return "".join(_BARS[math.ceil(8 * count / max(counts))] for count in counts) if len(counts) > 1 else ""
