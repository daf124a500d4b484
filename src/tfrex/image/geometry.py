"""Composes the crops, resizes and flips of a batch of images into one mapping for each image."""

from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array
from tfrex.records.permutation import hash_integers


class Geometry(NamedTuple):
    """Each attribute has the shape (images, 2), with the vertical axis first.

    An output of `sizes` pixels spans the source coordinates from `start` to `stop`, and is flipped if `stop < start`.
    Only source pixels from `clip_start` to `clip_stop` contribute. Output pixels outside that range are padding.
    """

    start: Array
    stop: Array
    clip_start: Array
    clip_stop: Array
    sizes: Array

    @staticmethod
    def create_identity(sizes: Array) -> "Geometry":
        zeros, ends = np.zeros(sizes.shape), sizes.astype(np.float64)
        return Geometry(zeros, ends, zeros, ends, sizes)

    def crop(self, offsets: Array, sizes: Array | tuple[int, int]) -> "Geometry":
        """The crop may extend beyond the image, which pads it."""
        sizes, extent = np.broadcast_to(sizes, self.sizes.shape), self.stop - self.start
        clipped = self._clip_to_output((offsets < 0) | (offsets + sizes > self.sizes))
        start, stop = (self.start + edge * extent / self.sizes for edge in (offsets, offsets + sizes))
        return clipped._replace(start=start, stop=stop, sizes=sizes)

    def resize(self, sizes: Array | tuple[int, int]) -> "Geometry":
        return self._clip_to_output(True)._replace(sizes=np.broadcast_to(sizes, self.sizes.shape))

    def flip_horizontally(self, is_flipped: Array) -> "Geometry":
        is_swapped = is_flipped[:, None] & [False, True]
        start, stop = np.where(is_swapped, self.stop, self.start), np.where(is_swapped, self.start, self.stop)
        return self._replace(start=start, stop=stop)

    def to_axes(self) -> Array:
        """Return float64 of shape (images, 2, 4): `start`, `stop`, `clip_start` and `clip_stop` for each axis."""
        return np.stack(self[:4], axis=-1)

    def _clip_to_output(self, where: Array | bool) -> "Geometry":
        low, high = np.minimum(self.start, self.stop), np.maximum(self.start, self.stop)
        return self._replace(
            clip_start=np.where(where, np.maximum(self.clip_start, low), self.clip_start),
            clip_stop=np.where(where, np.minimum(self.clip_stop, high), self.clip_stop),
        )


class RandomStreams:
    """A stream of random numbers for each uint64 seed, which depends neither on the other seeds nor on NumPy."""

    def __init__(self, seeds: Array):
        self._seeds, self._drawn_count = seeds, 0

    def draw_uniform(self, count: int, low: float = 0.0, high: float = 1.0) -> Array:
        """Return the next `count` numbers of each stream, as an array of shape (seeds, count)."""
        counters = np.arange(self._drawn_count, self._drawn_count + count, dtype=np.uint64)
        self._drawn_count += count
        return low + (hash_integers(self._seeds[:, None] + counters, 0) >> np.uint64(11)) * ((high - low) / 2**53)

    def draw_offsets(self, max_offsets: Array) -> Array:
        """Return integers from 0 to `max_offsets`, inclusive, which has the shape (seeds, 2)."""
        return (self.draw_uniform(2) * (max_offsets + 1)).astype(np.int64)
