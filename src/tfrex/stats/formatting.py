"""Statistics as text, for the terminal and the viewer."""

from tfrex.errors import escape_text
from tfrex.stats.results import FeatureStats, Histogram, Number, NumericSummary, TopValue, ValueStats


def format_number(number: Number | None, digits: int = 4) -> str:
    """Format an integer exactly, or a float with `digits` significant digits and an exponent only if needed."""
    if number is None:
        return ""
    if isinstance(number, int) or 10**digits <= abs(number) < 1e12:
        return f"{round(number):,}"
    return f"{number + 0.0:,.{digits}g}"


def format_share(part: int, total: int) -> str:
    """Format `part / total` as a percentage, never rounding to 0% or 100%."""
    if part in (0, total):
        return "100%" if part else "0%"
    percent = 100 * part / total
    if not 0.1 <= percent <= 99.9:
        return "<0.1%" if percent < 0.1 else ">99.9%"
    return f"{percent:.{0 if 10 <= percent <= 99 else 1}f}%"


def format_range(summary: NumericSummary) -> str:
    return str(summary.min) if summary.min == summary.max else f"{summary.min}..{summary.max}"


def describe_type(feature: FeatureStats, values: ValueStats | None) -> str:
    """Return, for example, "int64", "float32[768]", "string[0..12]" or "float32[7] x 10..40 steps"."""
    text = "null" if values is None else values.dtype
    if feature.lengths.count and (feature.lengths.min, feature.lengths.max) != (1, 1):
        text += f"[{format_range(feature.lengths)}]"
    if feature.steps is not None:
        text += f" x {format_range(feature.steps)} step{'' if feature.steps.max == 1 else 's'}"
    return text


def format_top_value(top: TopValue, width: int = 32) -> str:
    if isinstance(top.value, str):
        return f'"{escape_text(top.value[:width])}"{"..." * (len(top.value) > width)}'
    if isinstance(top.value, bytes):
        from tfrex.formatting.content import format_preview  # It imports NumPy, which `tfrex --help` does not need.

        return format_preview(top.value, width)
    return str(top.value) if isinstance(top.value, int) else format_number(top.value, 7)


def format_top_count(top: TopValue) -> str:
    return f"{top.count:,}{'' if top.exact else '+'}"


def get_informative_values(values: ValueStats) -> list[TopValue]:
    """Return the most frequent values, without numbers that occur only once, which are arbitrary."""
    return [top for top in values.top if top.count > 1 or values.dtype == "string"]


def coarsen_histogram(histogram: Histogram, max_bins: int) -> Histogram:
    """Merge adjacent bins until there are at most `max_bins`."""
    step = max(1, -(-len(histogram.counts) // max_bins))
    starts = range(0, len(histogram.counts), step)
    edges = [histogram.edges[start] for start in starts] + histogram.edges[-1:]
    return Histogram(edges, [sum(histogram.counts[start : start + step]) for start in starts])
