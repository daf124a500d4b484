"""Concatenates columns in bounded memory. Large arrays are written to temporary files and memory-mapped."""

import mmap
import tempfile
from typing import Any

import numpy as np

from tfrex.columns.types import Array, Masked, Ragged, Strings, concatenate_rows
from tfrex.records.file_source import FileSource
from tfrex.rlds.lazy_strings import SIZE, SOURCE, START, LazyStrings
from tfrex.rlds.step_columns import to_lazy_strings

_MAX_MEMORY_BYTES = 8 << 20  # Of one array.


class _ArraySpool:
    def __init__(self) -> None:
        self._stream = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._template, self.row_count = np.empty(0, np.uint8), 0

    def append(self, array: Array) -> None:
        self._stream.write(array.tobytes())
        self._template, self.row_count = array[:0].copy(), self.row_count + len(array)

    def finish(self) -> Array:
        with self._stream as stream:
            size = stream.tell()
            stream.seek(0)
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if size > _MAX_MEMORY_BYTES else stream.read()
        return np.frombuffer(data, self._template.dtype).reshape(self.row_count, *self._template.shape[1:])

    def __del__(self) -> None:
        self._stream.close()


class ColumnSpool:
    """All appended columns must have one structure. In the result, strings are LazyStrings of `files` or a buffer."""

    def __init__(self, files: FileSource):
        self._files = files
        self._children: dict[str, ColumnSpool] = {}
        self._array, self._bytes = _ArraySpool(), _ArraySpool()
        self._lists: list[list[object]] = []
        self._kind: type = np.ndarray
        self._is_text, self._value_count = False, 0

    def append(self, column: Any) -> None:
        children: dict[str, Any] = {}
        if isinstance(column, Strings) or (isinstance(column, np.ndarray) and column.dtype == object):
            column = to_lazy_strings(column)
        self._kind = type(column)
        if isinstance(column, dict):
            children = column
        elif isinstance(column, Masked):
            children = column._asdict()
        elif isinstance(column, Ragged):
            self._array.append(self._value_count + column.offsets[bool(self._array.row_count) :])
            self._value_count += len(column.values)
            children = {"values": column.values} | ({} if column.missing is None else {"missing": column.missing})
        elif isinstance(column, LazyStrings):
            self._append_strings(column)
        elif isinstance(column, list):
            self._lists.append(column)
        else:
            self._array.append(column)
        for name, child in children.items():
            if name not in self._children:
                self._children[name] = ColumnSpool(self._files)
            self._children[name].append(child)

    def _append_strings(self, column: LazyStrings) -> None:
        references = column.references.copy()
        is_in_memory = references[..., SOURCE] < 0
        sizes = references[is_in_memory, SIZE]
        references[is_in_memory, SOURCE] = ~0
        references[is_in_memory, START] = self._bytes.row_count + sizes.cumsum() - sizes
        self._bytes.append(column[is_in_memory].load().spans.join())
        self._array.append(references)
        self._is_text |= column.is_text

    def finish(self) -> Any:
        children = {name: child.finish() for name, child in self._children.items()}
        array, data = self._array.finish(), self._bytes.finish()
        if self._kind is dict:
            return children
        if self._kind is Masked:
            return Masked(**children)
        if self._kind is Ragged:
            return Ragged(offsets=array, **children)
        if self._kind is LazyStrings:
            return LazyStrings(array, self._files, [data], self._is_text)
        return concatenate_rows(self._lists) if self._lists else array
