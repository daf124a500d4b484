"""The range, moments and histogram of any number of values, in a few hundred bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import floor, frexp, isfinite, isnan, ldexp
from cython.cimports.libc.stdint import INT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import to_flat_array
from cython.cimports.tfrex.kernels.statistics.histogram import BINS, CHUNK, UNROLL, Bins, Chunk, Floats, PartialSums
from numpy.typing import ArrayLike

cnp.import_array()

_INFINITY_BITS = cython.declare(int32_t, 0x7F800000)


@cython.cclass
class Distribution:
    """The distribution of int64 or of float32 values. Its fields are in histogram.pxd.

    Bin `i` holds the values whose `floor(value / 2**exponent)` is `first_bin + i`. Such bins only ever join as the
    range grows, so the counts are exact without a second pass. NaNs and infinities are counted but otherwise excluded.
    """

    if TYPE_CHECKING:
        is_float: cython.bint
        count: int
        nans: int
        infinities: int
        zeros: int
        exponent: int
        first_bin: int
        bins: Bins
        low: int
        high: int
        low_float: float
        high_float: float
        origin: int
        center: float
        squares: float
        sum_high: int
        sum_low: int

    def __init__(self, is_float: cython.bint = False):
        self.is_float = is_float
        self.exponent = -149 if is_float else 0

    def add(self, values: ArrayLike) -> None:
        array: cnp.ndarray = to_flat_array(values, cnp.NPY_FLOAT32 if self.is_float else cnp.NPY_INT64)
        count: cython.Py_ssize_t = len(array)
        start: cython.Py_ssize_t = 0
        state = release_gil(8 * count)
        while start < count:
            size: cython.int = min(count - start, CHUNK)
            if self.is_float:
                _add_floats(self, cython.cast(cython.p_float, array.data) + start, size)
            else:
                _add_integers(self, cython.cast(cython.pointer[int64_t], array.data) + start, size)
            start += size
        reacquire_gil(state)

    @cython.cfunc
    @cython.exceptval(check=False)
    def init_constant(self, value: uint32_t, count: int64_t) -> cython.void:
        """Fill a new Distribution of integers with copies of one value."""
        self.count = self.bins[0] = count
        self.zeros = 0 if value else count
        self.origin = self.low = self.high = self.first_bin = value
        _add_to_sum(self, 0, value * count)

    @cython.cfunc
    @cython.exceptval(check=False)
    def merge(self, other: Distribution) -> cython.void:
        """Add another of the same type."""
        self.nans += other.nans
        self.infinities += other.infinities
        if not other.count:
            return
        if self.is_float:
            _extend_float_range(self, other.low_float, other.high_float)
        else:
            _extend_int_range(self, other.low, other.high)
        _add_bins(self, other.bins, other.exponent, other.first_bin)
        _add_to_sum(self, other.sum_high, other.sum_low)
        self.zeros += other.zeros
        _add_moments(self, other.count, _subtract_origin(self, other.origin) + other.center, other.squares)

    def get_bounds(self) -> tuple[float, float]:
        """Return the minimum and maximum. Like `mean` and `counts`, this requires `count > 0`."""
        if self.is_float:
            return self.low_float, self.high_float
        return self.low, self.high

    def mean(self) -> float:
        high: Any = self.sum_high  # Python's integers hold the whole sum.
        return self.center if self.is_float else ((high << 32) + self.sum_low) / self.count

    def get_counts(self) -> list[int]:
        """Return the bin counts, from the minimum's bin to the maximum's."""
        used: cython.int = BINS
        while used and not self.bins[used - 1]:
            used -= 1
        return [self.bins[i] for i in range(used)]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_integers(d: Distribution, values: cython.pointer[int64_t], count: cython.int) -> cython.void:
    low: int64_t = values[0]
    high: int64_t = low
    i: cython.int
    for i in range(count):
        low, high = min(low, values[i]), max(high, values[i])
    _extend_int_range(d, low, high)

    chunk = cython.declare(Chunk)
    shift: cython.int = d.exponent
    first: int64_t = d.first_bin
    sum_high: int64_t = 0
    sum_low: int64_t = 0
    zeros: cython.int = 0
    if _get_distance(low, high) < INT32_MAX >> 1 and shift < 30:  # 32 bits suffice, so the loop vectorises.
        within_bin: int32_t = low & (1 << shift) - 1
        low_slot: int32_t = (low >> shift) - first
        zero: int32_t = -low if low <= 0 <= high else -1
        for i in range(count):
            step: int32_t = values[i] - low
            chunk.slots[i] = low_slot + (within_bin + step >> shift)
            chunk.deltas[i] = step
            sum_low += step
            zeros += step == zero
        sum_high, sum_low = (low >> 32) * count, sum_low + cython.cast(int64_t, cython.cast(uint32_t, low)) * count
    else:
        for i in range(count):
            chunk.slots[i] = (values[i] >> shift) - first
            chunk.deltas[i] = _get_distance(low, values[i])
            sum_high += values[i] >> 32
            sum_low += cython.cast(uint32_t, values[i])
            zeros += values[i] == 0
    _add_to_sum(d, sum_high, sum_low)
    d.zeros += zeros
    _add_chunk(d, cython.address(chunk), count, _subtract_origin(d, low))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _extend_int_range(d: Distribution, low: int64_t, high: int64_t) -> cython.void:
    if not d.count:
        d.origin = d.low = d.high = d.first_bin = low
    if low < d.low or high > d.high:
        d.low, d.high = min(d.low, low), max(d.high, high)
        exponent: cython.int = d.exponent
        while _get_distance(d.low >> exponent, d.high >> exponent) >= BINS:
            exponent += 1
        _rebin(d, exponent, d.low >> exponent)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_to_sum(d: Distribution, high: int64_t, low: int64_t) -> cython.void:
    low += d.sum_low
    d.sum_high += high + (low >> 32)
    d.sum_low = cython.cast(uint32_t, low)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _subtract_origin(d: Distribution, value: int64_t) -> cython.double:
    distance: cython.double = _get_distance(min(value, d.origin), max(value, d.origin))
    return distance if value > d.origin else -distance


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_distance(low: int64_t, high: int64_t) -> uint64_t:
    return cython.cast(uint64_t, high) - cython.cast(uint64_t, low)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_floats(d: Distribution, values: cython.p_float, count: cython.int) -> cython.void:
    # The compiler uses vectors to compare integers, but not floats, which may be NaN.
    low_key: int32_t = INT32_MAX
    high_key: int32_t = -INT32_MAX - 1
    zeros: cython.int = 0
    bits: int32_t = 0
    i: cython.int
    for i in range(count):
        memcpy(cython.address(bits), values + i, 4)
        low_key, high_key = min(low_key, _to_ordered(bits)), max(high_key, _to_ordered(bits))
        zeros += not bits & INT32_MAX
    if high_key >= _INFINITY_BITS or low_key <= ~_INFINITY_BITS:
        _add_finite_floats(d, values, count)
        return
    d.zeros += zeros
    low: cython.double = _from_ordered(low_key)
    _extend_float_range(d, low, _from_ordered(high_key))

    chunk = cython.declare(Chunk)
    scale: cython.double = ldexp(1, -d.exponent)
    first: int32_t = d.first_bin
    for i in range(count):
        scaled: cython.double = values[i] * scale
        truncated: int32_t = cython.cast(int32_t, scaled)
        # The cast truncates, and a negative fraction means that it rounded up. Unlike floor(), it vectorises.
        fraction: cython.float = scaled - truncated + 0.0
        memcpy(cython.address(bits), cython.address(fraction), 4)
        chunk.slots[i] = truncated + (bits >> 31) - first
        chunk.deltas[i] = values[i] - low
    _add_chunk(d, cython.address(chunk), count, low)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_finite_floats(d: Distribution, values: cython.p_float, count: cython.int) -> cython.void:
    finite = cython.declare(Floats)
    finite_count: cython.int = 0
    nans: cython.int = 0
    i: cython.int
    for i in range(count):
        finite[finite_count] = values[i]
        finite_count += isfinite(values[i]) != 0
        nans += isnan(values[i]) != 0
    d.nans += nans
    d.infinities += count - finite_count - nans
    if finite_count:
        _add_floats(d, finite, finite_count)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _to_ordered(bits: int32_t) -> int32_t:
    """Map a float's bits to an integer with the same sort order. The mapping is its own inverse."""
    return bits ^ (bits >> 31 & INT32_MAX)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _from_ordered(key: int32_t) -> cython.double:
    bits: int32_t = _to_ordered(key)
    value: cython.float = 0
    memcpy(cython.address(value), cython.address(bits), 4)
    return value


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _extend_float_range(d: Distribution, low: cython.double, high: cython.double) -> cython.void:
    if d.count and d.low_float <= low and high <= d.high_float:
        return
    d.low_float = min(d.low_float, low) if d.count else low
    d.high_float = max(d.high_float, high) if d.count else high
    exponent: cython.int = d.exponent
    if d.low_float or d.high_float:  # No bin is finer than float32 is there, so a bin's number fits in 32 bits.
        frexp(max(-d.low_float, d.high_float), cython.address(exponent))
        exponent = max(d.exponent, exponent - 24)
    while floor(ldexp(d.high_float, -exponent)) - floor(ldexp(d.low_float, -exponent)) >= BINS:
        exponent += 1
    _rebin(d, exponent, cython.cast(int64_t, floor(ldexp(d.low_float, -exponent))))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _rebin(d: Distribution, exponent: cython.int, first_bin: int64_t) -> cython.void:
    old = cython.declare(Bins)
    memcpy(old, d.bins, cython.sizeof(Bins))
    memset(d.bins, 0, cython.sizeof(Bins))
    d.exponent, exponent = exponent, d.exponent
    d.first_bin, first_bin = first_bin, d.first_bin
    _add_bins(d, old, exponent, first_bin)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_bins(d: Distribution, bins: cython.pointer[int64_t], exponent: cython.int, first_bin: int64_t) -> cython.void:
    """Add `bins`, which must lie within the range of `d` and are therefore no wider than its bins."""
    i: cython.int
    for i in range(BINS):
        if bins[i]:
            d.bins[(first_bin + i >> min(63, d.exponent - exponent)) - d.first_bin] += bins[i]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_chunk(d: Distribution, chunk: cython.pointer[Chunk], count: cython.int, base: cython.double) -> cython.void:
    """Each value is `base + deltas[i]`. Squares are taken from near the values, so that large ids lose no precision."""
    partial = cython.declare(PartialSums)
    memset(cython.address(partial), 0, cython.sizeof(PartialSums))
    i: cython.int = 0
    j: cython.int
    while i + UNROLL <= count:
        for j in range(UNROLL):
            partial.bins[j][chunk.slots[i + j]] += 1
            partial.sums[j] += chunk.deltas[i + j]
            partial.squares[j] += chunk.deltas[i + j] * chunk.deltas[i + j]
        i += UNROLL
    total: cython.double = 0
    total_squares: cython.double = 0
    while i < count:
        partial.bins[0][chunk.slots[i]] += 1
        total += chunk.deltas[i]
        total_squares += chunk.deltas[i] * chunk.deltas[i]
        i += 1
    for j in range(UNROLL):
        total += partial.sums[j]
        total_squares += partial.squares[j]
        for i in range(BINS):
            d.bins[i] += partial.bins[j][i]
    _add_moments(d, count, base + total / count, max(0.0, total_squares - total * total / count))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_moments(d: Distribution, count: int64_t, center: cython.double, squares: cython.double) -> cython.void:
    """Chan, Golub and LeVeque's update of a mean and a sum of squared deviations."""
    delta: cython.double = center - d.center
    weight: cython.double = count / cython.cast(cython.double, d.count + count)
    d.squares += squares + delta * delta * d.count * weight
    d.center += delta * weight
    d.count += count
