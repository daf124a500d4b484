"""Sets of positions, stored as ranges."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


class RangeList:
    """The concatenation of some ascending, disjoint ranges. An offset is an index into that concatenation."""

    def __init__(self, ranges: Iterable[range]):
        self.ranges: list[range] = []
        for item in filter(None, ranges):
            if self.ranges and self.ranges[-1].stop == item.start:
                self.ranges[-1] = range(self.ranges[-1].start, item.stop)
            else:
                self.ranges.append(item)
        self._offsets = list(accumulate(map(len, self.ranges), initial=0))

    def __len__(self) -> int:
        return self._offsets[-1]

    def get_slice(self, start: int, stop: int) -> list[range]:
        """Return the ranges between the offsets `start` and `stop`, which are clipped to the length."""
        result = []
        for index in range(bisect_right(self._offsets, start) - 1, len(self.ranges)):
            if (offset := self._offsets[index]) >= stop:
                break
            result.append(self.ranges[index][max(0, start - offset) : stop - offset])
        return result
