"""Finds the numbers that float32 changes."""

import numpy as np

from tfrex.columns.coercion import DEFAULT_ROUNDING_TOLERANCE, round_to_float32
from tfrex.columns.types import Array

_SAMPLE_SIZE = 1024  # Where one number changes, most do.
_LOWEST_POWER = -324
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(_LOWEST_POWER, 40)])


def find_rounded_indices(values: Array, as_written: bool = True) -> Array:
    """Return the indices of the float64 values that float32 changes.

    No float is exactly 0.1, so with `as_written` a fraction is unchanged if its float32 prints the same digits.
    """
    with np.errstate(all="ignore"):
        if as_written and 1e-16 < (largest := np.abs(values).max(initial=0)) < 1e6:
            scale = 10.0 ** (5 - np.floor(np.log10(largest)))  # float32 preserves any six significant digits.
            if (np.rint(values * scale) / scale == values).all():
                return np.empty(0, np.intp)
        errors = np.abs(values.astype(np.float32) - values)
        indices = np.flatnonzero((errors > 0) & (errors < np.inf))
        if not as_written or not len(indices):
            return indices
        values, magnitudes = values[indices], np.abs(values[indices])
        # The float32 is right down to this decimal place, so the text must have had no digit beyond it.
        steps = _POWERS_OF_TEN[np.ceil(np.log10(errors[indices] * 1.999996)).astype(np.intp) - _LOWEST_POWER]
        has_same_digits = np.abs(np.rint(values / steps) * steps - values) <= magnitudes * 1e-14
        return indices[~has_same_digits | ((values == np.floor(values)) & (magnitudes < 1e16))]


def find_first_rounded(values: Array, as_written: bool = True) -> float | None:
    for part in (values[:_SAMPLE_SIZE], values[_SAMPLE_SIZE:]):
        if len(part) and len(indices := find_rounded_indices(part, as_written)):
            return float(part[indices[0]])
    return None


def check_whole_numbers(values: Array) -> None:
    """Raise ValueConversionError if all values are integers, such as ids, and float32 would change one."""
    finite = values[np.isfinite(values)]
    if ((finite == np.floor(finite)) & (np.abs(finite) <= 2.0**64)).all():
        round_to_float32(finite, DEFAULT_ROUNDING_TOLERANCE)
