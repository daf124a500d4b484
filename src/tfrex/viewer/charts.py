"""Chart geometry, in a 100 by 100 view box that the page scales."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from tfrex.stats.formatting import format_number
from tfrex.stats.results import NumericSummary

_MIN_SLOTS = 6
_MIN_BAR_HEIGHT = 3  # A single outlier must still show.
_MAX_TRACES = 16


class HistogramBar(NamedTuple):
    left: float
    width: float
    height: float
    title: str


def build_bars(summary: NumericSummary) -> list[HistogramBar]:
    """Return a bar for each non-empty bin, or no bars if all values are equal."""
    edges, counts = summary.histogram.edges, summary.histogram.counts
    if summary.min == summary.max:
        return []
    slot, max_count = 100 / len(counts), max(counts)
    width = 0.86 * min(slot, 100 / _MIN_SLOTS)
    stride = (100 - width) / (len(counts) - 1)
    heights = [round(max(_MIN_BAR_HEIGHT, 100 * count / max_count)) for count in counts]
    return [
        HistogramBar(round(i * stride, 1), round(width, 1), heights[i], _format_bin(edges[i], edges[i + 1], count))
        for i, count in enumerate(counts)
        if count
    ]


def _format_bin(low: float, high: float, count: int) -> str:
    if isinstance(low, int):
        return f"{low:,}: {count:,}" if high == low + 1 else f"{low:,} to {high - 1:,}: {count:,}"
    return f"{format_number(low, 6)} to under {format_number(high, 6)}: {count:,}"


def build_traces(steps: Sequence[Sized], slots: int) -> list[str]:
    """Return an SVG path per vector component, each scaled separately, with gaps at non-finite values."""
    if len(steps) < 2 or not 0 < len(steps[0]) <= _MAX_TRACES:
        return []
    values = np.array(steps, float).T
    is_finite = np.isfinite(values)
    low = values.min(axis=1, where=is_finite, initial=np.inf, keepdims=True)
    high = values.max(axis=1, where=is_finite, initial=-np.inf, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        heights = np.where(high > low, 95 - 90 * (values - low) / (high - low), 50)
    return [
        "".join(
            f"{'L' if step and finite[step - 1] else 'M'}{100 * step / (slots - 1):.1f} {height:.0f}"
            for step, height in enumerate(line.tolist())
            if finite[step]
        )
        for line, finite in zip(heights, is_finite.tolist(), strict=True)
    ]
