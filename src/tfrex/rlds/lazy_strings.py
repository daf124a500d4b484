"""A column of bytes values that are read, and verified against the step index, only when they are needed."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfrex.columns.types import Array, Strings
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import CorruptRecordError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.locator import compute_checksums
from tfrex.records.file_source import FileSource
from tfrex.storage.compression.content_reader import read_ranges

# The columns of a table of references. A source of 0 or more is the index of a file, and `~source` that of a buffer.
SOURCE, START, SIZE, CHECKSUM = range(4)


class LazyStrings:
    """The last axis of `references` is a byte range of one of `files`, or of `buffers`, which need no checksum."""

    __slots__ = ("buffers", "files", "is_text", "references")

    def __init__(
        self, references: Array, files: FileSource | None, buffers: Sequence[Array] = (), is_text: bool = False
    ):
        self.references, self.files, self.buffers, self.is_text = references, files, buffers, is_text

    @staticmethod
    def from_strings(strings: Strings) -> "LazyStrings":
        offsets, references = strings.spans.get_offsets(), np.full((len(strings.spans), 4), ~0)
        references[:, START], references[:, SIZE] = offsets[:-1], np.diff(offsets)
        return LazyStrings(references.reshape(*strings.shape, 4), None, [strings.spans.join()], strings.is_text)

    @staticmethod
    def concatenate(parts: Sequence["LazyStrings"]) -> "LazyStrings":
        references = np.concatenate([part.references for part in parts])
        first_buffers = np.cumsum([0, *(len(part.buffers) for part in parts[:-1])])
        sources = references.reshape(-1, 4)[:, SOURCE]
        sources -= first_buffers.repeat([part.references.size // 4 for part in parts]) * (sources < 0)
        files = next((part.files for part in parts if part.files is not None), None)
        buffers = [buffer for part in parts for buffer in part.buffers]
        return LazyStrings(references, files, buffers, any(part.is_text for part in parts))

    def __len__(self) -> int:
        return len(self.references)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.references.shape[:-1]

    def __getitem__(self, rows: Array | slice) -> "LazyStrings":
        return LazyStrings(self.references[rows], self.files, self.buffers, self.is_text)

    def load(self) -> Strings:
        """Read all values. Raises CorruptRecordError if one does not match its checksum."""
        references = self.references.reshape(-1, 4)
        order = np.lexsort((references[:, SIZE], references[:, START], references[:, SOURCE]))
        references = references[order]
        groups = [references[run] for _, run in iter_runs(references[:, SOURCE])]
        if self.files is not None and self.files.concurrency > 1 and len(groups) > 1 and groups[-1][0, SOURCE] >= 0:
            parts = list(ordered_map(self._read_source, groups, self.files.concurrency, is_eager=True))
        else:
            parts = list(map(self._read_source, groups))
        return Strings(Spans.concatenate(parts).take(np.argsort(order)), self.shape, self.is_text)

    def prefetch(self, rows: Array) -> "LazyStrings":
        """Return the same values, with those at the distinct `rows` in memory."""
        loaded, references = LazyStrings.from_strings(self[rows].load()), self.references.copy()
        loaded.references[..., SOURCE] = ~len(self.buffers)
        references[rows] = loaded.references
        return LazyStrings(references, self.files, [*self.buffers, *loaded.buffers], self.is_text)

    def _read_source(self, references: Array) -> Spans:
        source, starts = references.item(0, SOURCE), references[:, START]
        stops = starts + references[:, SIZE]
        if source < 0:
            return Spans.within(self.buffers[~source], starts, stops)
        assert self.files is not None
        file = self.files.files[source]
        spans = read_ranges(file, starts, stops)
        if (is_corrupt := compute_checksums(spans) != references[:, CHECKSUM]).any():
            file.check_unchanged()
            start, index = int(starts[is_corrupt.argmax()]), self.files.index_manager.get_index(source)
            record = min(int(np.searchsorted(index.stops, start)), len(index) - 1)
            reason = (
                f"the value at offset {start:,} does not match its checksum in the step index; check the file with "
                "`tfrex verify`, and if it is intact, run `tfrex index --steps` again"
            )
            raise CorruptRecordError(reason, file.path, record, int(index.starts[record]))
        return spans


def iter_runs(values: Array) -> Iterator[tuple[int, slice]]:
    """Yield the value and the slice of each run of equal `values`."""
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()][: len(values)]
    return zip(values[starts].tolist(), map(slice, starts, [*starts[1:], len(values)]), strict=True)


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `range(start, start + length)` for each pair."""
    return (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
