"""Replace a shuffle window gradually. Saved states depend on this assignment, so it must never change.

The data is read in slots, `overlap` of which make up a window. Row `r` of a slot belongs to part `r % overlap`, and
the parts of a slot are delivered in consecutive segments. Segment `s` has rows of slots `s:s + overlap`.
"""

from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array


class WindowOverlap(NamedTuple):
    slot_count: int
    overlap: int

    @property
    def segment_count(self) -> int:
        return max(1, self.slot_count - self.overlap + 1)

    def get_slots(self, segment: int) -> range:
        return range(segment, min(segment + self.overlap, self.slot_count))

    def select_rows(self, segment: int, slot_sizes: Array) -> Array:
        """Return the rows of `segment`, as indices into the concatenation of its slots, which have `slot_sizes`."""
        slots = np.array(self.get_slots(segment)).repeat(slot_sizes)
        rows = np.arange(len(slots)) - (slot_sizes.cumsum() - slot_sizes).repeat(slot_sizes)
        return np.flatnonzero(self._get_segments(slots, rows % self.overlap) == segment)

    def count_rows(self, slot_sizes: Array) -> Array:
        """Return the row count of each segment, given that of every slot."""
        counts, parts = np.zeros(self.segment_count, np.int64), np.arange(self.overlap)
        part_sizes = (slot_sizes[:, None] - parts + self.overlap - 1) // self.overlap
        np.add.at(counts, self._get_segments(np.arange(self.slot_count)[:, None], parts), part_sizes)
        return counts

    def _get_segments(self, slots: Array, parts: Array) -> Array:
        return np.clip(slots + parts - self.overlap + 1, 0, self.segment_count - 1)
