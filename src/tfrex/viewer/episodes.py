"""The steps of an RLDS episode or of a SequenceExample, laid out for a slider."""

import re
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array, Steps
from tfrex.formatting.records import format_value
from tfrex.viewer.cells import build_value_cell
from tfrex.viewer.charts import build_traces
from tfrex.viewer.entries import EmbeddedImage, Labels, ViewerRecord

# RLDS concatenates each field's steps, so only a field with one value per step gives the step count.
_SCALAR_STEP_FEATURES = ("steps/is_first", "steps/is_last", "steps/is_terminal", "steps/reward")
_RAGGED = re.compile(r"/ragged_(flat_values|row_lengths_[1-9]\d*)$")  # These do not divide evenly into steps.
_MAX_SERIES = 100
_MAX_CELLS = 20_000


class StepSeries(NamedTuple):
    """One feature's value per step: `frames` for images, and otherwise `texts` with `traces` or an `overview`."""

    name: str
    kind: str
    texts: list[str]
    traces: list[str]
    frames: list[EmbeddedImage | None]
    overview: str = ""


class EpisodeView(NamedTuple):
    """Steps `start:stop` of `length`."""

    length: int
    start: int
    stop: int
    window: int
    series: list[StepSeries]


def find_episode(
    entry: ViewerRecord, names: list[str], labels: Labels, start: int, max_steps: int
) -> EpisodeView | None:
    step_features = dict(list(_find_step_features(entry, names).items())[:_MAX_SERIES])
    if (length := max(map(len, step_features.values()), default=0)) < 2:
        return None
    window = min(max_steps, _MAX_CELLS // len(step_features))
    start = min(start, length - 1)
    shown = range(start, min(start + window, length))
    series = [_build_series(entry, name, steps, shown, labels) for name, steps in step_features.items()]
    return EpisodeView(length, shown.start, shown.stop, window, series)


def _find_step_features(entry: ViewerRecord, names: list[str]) -> dict[str, Steps | Array]:
    count = next(filter(None, (len(entry.get_numbers(name)) for name in _SCALAR_STEP_FEATURES)), 0)
    features: dict[str, Steps | Array] = {}
    for name in names:
        if (value := entry.row[name]) is None or not len(value):
            continue
        if isinstance(value, Steps):
            features[name] = value
        elif count and len(value) % count == 0 and name.startswith("steps/") and not _RAGGED.search(name):
            features[name] = np.asarray(value, object if isinstance(value, list) else None).reshape(count, -1)
    return features


def _build_series(entry: ViewerRecord, name: str, steps: Steps | Array, shown: range, labels: Labels) -> StepSeries:
    if isinstance(steps, np.ndarray) and steps.dtype == object:
        steps = Steps(steps[: shown.stop].tolist())
    values = list(steps[shown.start : shown.stop])
    kind = format_value(next((value for value in values if value is not None), None), 1).kind
    if values and entry.get_image(name) is not None:
        counts = [len(steps[step]) if isinstance(steps[step], list) else 0 for step in range(shown.start + len(values))]
        offsets = list(accumulate(counts, initial=0))
        if max(counts) == 1:
            frames = [entry.get_image(name, offsets[step]) if counts[step] else None for step in shown[: len(values)]]
            if any(frames):
                return StepSeries(name, kind, [], [], frames)
    is_uniform = all(isinstance(value, np.ndarray) and len(value) == len(values[0]) for value in values)
    lines = build_traces(values, len(shown)) if values and is_uniform else []
    texts = [build_value_cell(value, name, labels, 160).text for value in values]
    is_scalar = all(value is not None and len(value) == 1 for value in values)
    overview = format_value([value[0] for value in values], 80).values if is_scalar and len({*texts}) > 1 else ""
    return StepSeries(name, kind, texts, lines, [], overview)
