"""Divide the undelivered positions of an epoch into ranks and batches.

This module knows nothing of what is at a position. Saved states depend on the division, so it must never change.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tfrex.loader.ranges import RangeList


class Shard(NamedTuple):
    """One of the `world_size` processes that divide an epoch."""

    rank: int
    world_size: int


class Phase(NamedTuple):
    """A part of an epoch, in which each of `world_size` ranks delivered `batch_count` batches."""

    world_size: int
    batch_size: int
    batch_count: int


@dataclass(frozen=True)
class Schedule:
    """One rank's share of the undelivered positions: `row_count` of them from `offset`, in `batch_count` batches."""

    offset: int
    row_count: int
    batch_count: int
    batch_size: int
    remainder: str

    @staticmethod
    def create(total_rows: int, batch_size: int, shard: Shard, remainder: str) -> "Schedule":
        share, extra = divmod(total_rows, shard.world_size)
        batch_count = share // batch_size if remainder == "drop" else -(-(share + bool(extra)) // batch_size)
        offset = shard.rank * share + min(shard.rank, extra)
        return Schedule(offset, share + (shard.rank < extra), batch_count, batch_size, remainder)

    def get_batch_start(self, batch: int) -> int:
        """Return the number of rows that the rank reads before `batch`. Those beyond `row_count` are padding."""
        start = batch * self.batch_size
        if self.remainder != "even":
            return start
        if batch == self.batch_count:
            # An empty batch reads one row of padding, which gives its columns their types and shapes.
            return self.row_count + (self.row_count < self.batch_count)
        if start == self.row_count:  # The last batch would be empty, so it takes half of the previous one.
            return max(0, start - self.batch_size // 2)
        return start

    def get_positions(self, undelivered: RangeList, first_batch: int) -> list[range]:
        """Return the positions that the rank reads from `first_batch` on. Padding is the positions after its share."""
        start, stop = self.get_batch_start(first_batch), self.get_batch_start(self.batch_count)
        share = undelivered.get_slice(self.offset, self.offset + self.row_count)
        end = share[-1].stop if share else 0
        return RangeList([*share, range(end, end + stop - self.row_count)]).get_slice(start, stop)


def validate_division(total_rows: int, batch_size: int, shard: Shard, remainder: str) -> None:
    """Raise ValueError unless a whole epoch of `total_rows` can be divided with these arguments."""
    rank, world_size = shard
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, found {batch_size}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, found rank={rank} and world_size={world_size}")
    if remainder not in ("even", "drop", "pad"):
        raise ValueError(f'remainder must be "even", "drop" or "pad", found {remainder!r}')
    batch_count = Schedule.create(total_rows, batch_size, shard, remainder).batch_count
    if remainder == "even" and total_rows // world_size < batch_count:
        raise ValueError(
            f"{total_rows:,} records cannot give {world_size} ranks {batch_count:,} batches each with none empty; "
            'pass remainder="pad" or remainder="drop"'
        )


def find_undelivered(total_rows: int, phases: tuple[Phase, ...], remainder: str) -> RangeList:
    """Return the positions of an epoch that no rank delivered in `phases`."""
    undelivered = RangeList([range(total_rows)])
    for world_size, batch_size, batch_count in phases:
        ranges = []
        for rank in range(min(world_size, len(undelivered))):
            schedule = Schedule.create(len(undelivered), batch_size, Shard(rank, world_size), remainder)
            start = schedule.offset + schedule.get_batch_start(batch_count)
            ranges += undelivered.get_slice(start, schedule.offset + schedule.row_count)
        undelivered = RangeList(ranges)
    return undelivered
