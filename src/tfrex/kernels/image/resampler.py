"""Crops, resizes and flips an 8-bit image in one pass, with the antialiasing filters of Pillow and torchvision.

Compilers vectorize a weighted sum of rows, but not one of neighboring pixels. So each band of output rows is filtered
vertically, transposed, filtered by the same loop again, and transposed into the output.
"""

import cython
from cython.cimports.libc.math import ceil, fabs, floor
from cython.cimports.libc.stdint import int16_t, int32_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfrex.kernels.image.resampler import (
    BAND_HEIGHT,
    BILINEAR,
    LANE_COUNT,
    MAX_SHORT_TAPS,
    NEAREST,
    WEIGHT_BITS,
    Axis,
    LongSums,
    Pixels,
    ShortSums,
    Taps,
)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def get_filter_radius(axis: Axis, output_size: cython.Py_ssize_t, interpolation: cython.int) -> cython.double:
    """In source pixels. Each interpolation's number is its radius without antialiasing."""
    return interpolation * max(fabs(axis.stop - axis.start) / output_size, 1.0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def resample_pixels(
    source: Pixels, vertical: Axis, horizontal: Axis, interpolation: cython.int, output: Pixels
) -> cython.bint:
    """Return False if memory ran out."""
    if _is_pixel_aligned(vertical, output.height) and _is_pixel_aligned(horizontal, output.width):
        interpolation = NEAREST
    rows: cython.pointer[Taps] = _create_taps(vertical, source.height, output.height, interpolation)
    columns: cython.pointer[Taps] = _create_taps(horizontal, source.width, output.width, interpolation)
    succeeded: cython.bint = rows != cython.NULL and columns != cython.NULL
    if succeeded and interpolation == NEAREST:
        _copy_nearest(source, rows, columns, output)
    elif succeeded:
        succeeded = _filter_image(source, rows, columns, output)
    free(rows)
    free(columns)
    return succeeded


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_pixel_aligned(axis: Axis, output_size: cython.Py_ssize_t) -> cython.bint:
    return fabs(axis.stop - axis.start) == output_size and axis.start == floor(axis.start)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _create_taps(
    axis: Axis, source_size: cython.Py_ssize_t, output_size: cython.Py_ssize_t, interpolation: cython.int
) -> cython.pointer[Taps]:
    """Return the taps of each output pixel and their weights in one allocation, or NULL."""
    origin: cython.double = max(floor(axis.clip_start), 0.0)
    clip_size: cython.double = max(min(ceil(axis.clip_stop), cython.cast(cython.double, source_size)) - origin, 0.0)
    step: cython.double = fabs(axis.stop - axis.start) / output_size
    radius: cython.double = get_filter_radius(axis, output_size, interpolation)
    max_count: cython.Py_ssize_t = cython.cast(cython.Py_ssize_t, min(2 * radius, clip_size)) + 2
    table: cython.pointer[Taps] = cython.cast(
        cython.pointer[Taps], calloc(output_size, cython.sizeof(Taps) + 6 * max_count)
    )
    if table == cython.NULL:
        return table
    weights: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], table + output_size)
    short_weights: cython.pointer[int16_t] = cython.cast(cython.pointer[int16_t], weights + output_size * max_count)
    # Accumulated from the clip's origin as in Pillow, so that nearest interpolation breaks ties in the same way.
    center: cython.double = min(axis.start, axis.stop) - origin + step / 2
    index: cython.Py_ssize_t
    for index in range(output_size):
        taps: cython.pointer[Taps] = table + (index if axis.start <= axis.stop else output_size - 1 - index)
        if 0 <= center < clip_size:
            taps.first, taps.count = cython.cast(cython.Py_ssize_t, center), 1
            if interpolation != NEAREST:
                taps.first = cython.cast(cython.Py_ssize_t, max(center - radius + 0.5, 0.0))
                taps.count = cython.cast(cython.Py_ssize_t, min(center + radius + 0.5, clip_size)) - taps.first
                taps.weights, taps.short_weights = weights + index * max_count, short_weights + index * max_count
                _compute_weights(taps, taps.first + 0.5 - center, interpolation / radius, interpolation)
            taps.first += cython.cast(cython.Py_ssize_t, origin)
        center += step
    return table


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compute_weights(
    taps: cython.pointer[Taps], offset: cython.double, scale: cython.double, interpolation: cython.int
) -> cython.void:
    """Round the running sum rather than each weight, so that the weights add up to exactly 1."""
    total: cython.double = 0
    tap: cython.Py_ssize_t
    for tap in range(taps.count):
        total += _evaluate_filter(fabs(offset + tap) * scale, interpolation)
    factor: cython.double = (1 << WEIGHT_BITS) / total
    running_sum: cython.double = 0
    previous: int32_t = 0
    for tap in range(taps.count):
        running_sum += _evaluate_filter(fabs(offset + tap) * scale, interpolation)
        current: int32_t = cython.cast(int32_t, running_sum * factor + 0.5)
        taps.weights[tap] = current - previous
        taps.short_weights[tap] = (current + 128 >> 8) - (previous + 128 >> 8)
        previous = current


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _evaluate_filter(distance: cython.double, interpolation: cython.int) -> cython.double:
    """The triangle filter, or Keys' cubic with a = -0.5."""
    if interpolation == BILINEAR:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return -0.5 * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_nearest(
    source: Pixels, rows: cython.pointer[Taps], columns: cython.pointer[Taps], output: Pixels
) -> cython.void:
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    channels: cython.Py_ssize_t = output.channels
    is_contiguous: cython.bint = True
    for x in range(output.width):
        is_contiguous &= columns[x].count == 1 and columns[x].first == columns[0].first + x
    memset(output.data, 0, output.height * output.width * channels)
    for y in range(output.height):
        if not rows[y].count:
            continue
        source_row: cython.p_const_uchar = source.data + rows[y].first * source.width * channels
        output_row: cython.p_uchar = output.data + y * output.width * channels
        if is_contiguous:
            memcpy(output_row, source_row + columns[0].first * channels, output.width * channels)
            continue
        for x in range(output.width):
            if columns[x].count:
                _copy_pixel(output_row + x * channels, source_row + columns[x].first * channels, channels)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_pixel(output: cython.p_uchar, pixel: cython.p_const_uchar, channels: cython.Py_ssize_t) -> cython.void:
    """A constant size lets the compiler inline `memcpy`."""
    if channels == 3:
        memcpy(output, pixel, 3)
    elif channels == 1:
        output[0] = pixel[0]
    elif channels == 4:
        memcpy(output, pixel, 4)
    else:
        memcpy(output, pixel, channels)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _filter_image(
    source: Pixels, rows: cython.pointer[Taps], columns: cython.pointer[Taps], output: Pixels
) -> cython.bint:
    x: cython.Py_ssize_t
    y: cython.Py_ssize_t
    channels: cython.Py_ssize_t = output.channels
    left: cython.Py_ssize_t = source.width
    right: cython.Py_ssize_t = 0
    for x in range(output.width):
        if columns[x].count:
            left, right = min(left, columns[x].first), max(right, columns[x].first + columns[x].count)
    width: cython.Py_ssize_t = max(right - left, 0)
    # Pixels are moved as 4 bytes whatever their size, so the row has padding.
    band: cython.p_uchar = cython.cast(cython.p_uchar, calloc(width + output.width + 1, LANE_COUNT + 4))
    if band == cython.NULL:
        return False
    filtered_band: cython.p_uchar = band + width * LANE_COUNT
    row: cython.p_uchar = filtered_band + output.width * LANE_COUNT
    source_stride: cython.Py_ssize_t = source.width * channels
    wide_store_count: cython.Py_ssize_t = max(output.width - 3 // channels, 0)
    top: cython.Py_ssize_t = 0
    while top < output.height:
        row_count: cython.Py_ssize_t = min(output.height - top, cython.cast(cython.Py_ssize_t, BAND_HEIGHT))
        for y in range(row_count):
            first_row: cython.p_const_uchar = source.data + rows[top + y].first * source_stride + left * channels
            _filter_rows(first_row, source_stride, rows + top + y, width * channels, row)
            for x in range(width):
                memcpy(band + x * LANE_COUNT + 4 * y, row + x * channels, 4)
        for x in range(output.width):
            first_column: cython.p_const_uchar = band + max(columns[x].first - left, 0) * LANE_COUNT
            _filter_rows(first_column, LANE_COUNT, columns + x, LANE_COUNT, filtered_band + x * LANE_COUNT)
        for y in range(row_count):
            output_row: cython.p_uchar = output.data + (top + y) * output.width * channels
            for x in range(wide_store_count):  # The next pixel overwrites the surplus bytes.
                memcpy(output_row + x * channels, filtered_band + x * LANE_COUNT + 4 * y, 4)
            for x in range(wide_store_count, output.width):
                _copy_pixel(output_row + x * channels, filtered_band + x * LANE_COUNT + 4 * y, channels)
        top += row_count
    free(band)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _filter_rows(
    source: cython.p_const_uchar,
    stride: cython.Py_ssize_t,
    taps: cython.pointer[Taps],
    size: cython.Py_ssize_t,
    output: cython.p_uchar,
) -> cython.void:
    """Write the weighted sum of `taps.count` rows of `size` bytes."""
    offset: cython.Py_ssize_t = 0
    while offset < size:
        if taps.count > MAX_SHORT_TAPS or size < LANE_COUNT:
            lane_count: cython.Py_ssize_t = min(size - offset, cython.cast(cython.Py_ssize_t, LANE_COUNT))
            _sum_long(source + offset, stride, taps, lane_count, output + offset)
        else:
            offset = min(offset, size - LANE_COUNT)  # The last block overlaps the previous one.
            _sum_short(source + offset, stride, taps, output + offset)
        offset += LANE_COUNT


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sum_short(
    source: cython.p_const_uchar, stride: cython.Py_ssize_t, taps: cython.pointer[Taps], output: cython.p_uchar
) -> cython.void:
    """Sums have 5 fractional bits. Each product is the high half of a 16-bit multiplication, and so is rounded down.

    Pixels are centered on 0, because GCC emits that instruction only if it cannot prove a factor to be unsigned.
    """
    sums = cython.declare(ShortSums)
    lane: cython.Py_ssize_t
    tap: cython.Py_ssize_t
    rounding: int16_t = 16 + taps.count // 2 + (128 << 5 if taps.count else 0)
    for lane in range(LANE_COUNT):
        sums[lane] = rounding
    for tap in range(taps.count):
        weight: int16_t = taps.short_weights[tap]
        for lane in range(LANE_COUNT):
            sums[lane] += cython.cast(int16_t, (source[tap * stride + lane] - 128) * 128) * weight >> 16
    for lane in range(LANE_COUNT):
        value: int16_t = sums[lane] >> 5
        value = value if value > 0 else 0
        value = value if value < 255 else 255
        output[lane] = cython.cast(cython.uchar, value)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sum_long(
    source: cython.p_const_uchar,
    stride: cython.Py_ssize_t,
    taps: cython.pointer[Taps],
    lane_count: cython.Py_ssize_t,
    output: cython.p_uchar,
) -> cython.void:
    sums = cython.declare(LongSums)
    lane: cython.Py_ssize_t
    tap: cython.Py_ssize_t
    for lane in range(lane_count):
        sums[lane] = 1 << WEIGHT_BITS - 1
    for tap in range(taps.count):
        weight: int32_t = taps.weights[tap]
        for lane in range(lane_count):
            sums[lane] += source[tap * stride + lane] * weight
    for lane in range(lane_count):
        output[lane] = min(max(sums[lane] >> WEIGHT_BITS, 0), 255)
