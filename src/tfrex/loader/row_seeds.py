"""Seeds for the random draws of a decoder, which depend only on a key and on each row's position."""

from collections.abc import Callable, Sequence

import numpy as np

from tfrex.columns.types import Array
from tfrex.loader.cursor import Segment
from tfrex.records.block import Block, RecordLocation
from tfrex.records.permutation import derive_key, hash_integers


class SeededBlock:
    """A block with a seed for each row, which stays with the row when `on_decode_error` slices the block."""

    def __init__(self, block: Block, seeds: Array):
        self.block, self.seeds, self.error = block, seeds, block.error

    def __len__(self) -> int:
        return len(self.seeds)

    def locate(self, row: int) -> RecordLocation:
        return self.block.locate(row)

    def slice(self, start: int, stop: int) -> "SeededBlock":
        return SeededBlock(self.block.slice(start, stop), self.seeds[start:stop])


def seed_block(block: Block, segments: Sequence[Segment], key: int) -> SeededBlock:
    positions = np.concatenate([segment.position + np.arange(segment.row_count) for segment in segments])
    return SeededBlock(block, hash_integers(positions, key))


def decode_seeded_block(decode: Callable[[Block, Array], object], key: int, block: SeededBlock | Block) -> object:
    if not isinstance(block, SeededBlock):  # The replacement of an undecodable row.
        block = SeededBlock(block, np.array([derive_key(key, block.locate(0)[1])], np.uint64))
    return decode(block.block, block.seeds)
