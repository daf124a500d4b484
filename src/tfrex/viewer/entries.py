"""One record as the viewer represents it, and the images in it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.types import Array, Steps
from tfrex.formatting.content import identify_content
from tfrex.formatting.records import parse_row
from tfrex.records.block import Block
from tfrex.records.record_source import RecordSource

Labels: TypeAlias = Mapping[str, Sequence[str]]  # The names of each feature's classes, from the metadata.
StoredValue: TypeAlias = Array | list[bytes] | Steps | None

PAYLOAD = "payload"
_MAX_PIXELS = 1 << 27  # A small file can declare more pixels than a browser has memory for.
_SIZE_NAMES = (("image/height", "image/width"), ("height", "width"))


class EmbeddedImage(NamedTuple):
    """Bytes value `item` of feature index `feature`. If `media_type` is None, `data` is raw 8-bit pixels."""

    record: int
    feature: int
    item: int
    name: str
    data: bytes
    height: int
    width: int
    summary: str
    media_type: str | None


class ViewerRecord:
    """`row` is the record as from `tfrex.read`, sorted by name. A non-Example payload is the feature PAYLOAD."""

    def __init__(self, number: int, path: str | None, number_in_file: int, payload: bytes):
        self.number, self.path, self.number_in_file, self.size = number, path or "", number_in_file, len(payload)
        row = parse_row(payload)
        self.is_example = row is not None
        self.row: dict[str, Any] = {PAYLOAD: [payload]} if row is None else dict(sorted(row.items()))
        self._strings: dict[str, list[bytes]] = {}

    @cached_property
    def names(self) -> list[str]:
        return list(self.row)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.row)}

    def get_strings(self, name: str) -> list[bytes]:
        """Return the bytes values of feature `name`, concatenated over its steps."""
        value = self.row.get(name)
        if not isinstance(value, Steps):
            return value if isinstance(value, list) else []
        if name not in self._strings:
            self._strings[name] = [item for step in value if isinstance(step, list) for item in step]
        return self._strings[name]

    def get_numbers(self, name: str) -> Array:
        value = self.row.get(name)
        return value if isinstance(value, np.ndarray) else np.empty(0)

    def get_image(self, name: str, item: int = 0) -> EmbeddedImage | None:
        if item >= len(strings := self.get_strings(name)):
            return None
        data = strings[item]
        identity = self.number, self._positions[name], item, name, data
        content = identify_content(data)
        if content.kind == "image":
            height, width = content.shape
            is_supported = height * width <= _MAX_PIXELS
            return (
                EmbeddedImage(*identity, height, width, content.summary, content.media_type) if is_supported else None
            )
        if content.kind == "binary" and (size := self._declared_size) and len(data) / math.prod(size) in (1, 3, 4):
            return EmbeddedImage(*identity, *size, f"bytes interpreted as {size[1]}x{size[0]} pixels", None)
        return None

    def get_images(self, name: str, max_count: int) -> list[EmbeddedImage]:
        """Return the images among the first `max_count` values of feature `name`."""
        images = (self.get_image(name, item) for item in range(min(max_count, len(self.get_strings(name)))))
        return list(filter(None, images))

    @cached_property
    def _declared_size(self) -> tuple[int, int] | None:
        for names in _SIZE_NAMES:
            sizes = [self.get_numbers(name) for name in names]
            if all(size.dtype.kind == "i" and len(size) == 1 and size[0] > 1 for size in sizes):
                return int(sizes[0][0]), int(sizes[1][0])
        return None


def iter_entries(blocks: Iterable[Block], first: int) -> Iterator[ViewerRecord]:
    """Yield the records of `blocks`, numbered from `first`."""
    for block in blocks:
        for row, payload in enumerate(block.payloads):
            yield ViewerRecord(first + row, *block.locate(row), payload)
        first += len(block)


def take_within_budget(records: RecordSource, rows: Array, max_bytes: int) -> Block:
    """Read the leading `rows` that fit in `max_bytes`, and at least one."""
    return records.take(rows[: max(1, np.searchsorted(records.get_sizes(rows).cumsum(), max_bytes))]).raise_if_failed()


def get_class_name(labels: Labels, name: str, number: object) -> str | None:
    names = labels.get(name, ())
    return names[int(number)] if isinstance(number, int | np.integer) and 0 <= number < len(names) else None
