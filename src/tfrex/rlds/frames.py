"""The encoded images that an episode transform receives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tfrex.columns.types import Array
from tfrex.errors import RowError
from tfrex.rlds.column_decoder import ColumnDecoder
from tfrex.rlds.step_assembly import create_empty_value
from tfrex.rlds.step_columns import concatenate_columns, get_value_sizes, take_column
from tfrex.schema.field import Field, Shape


class Frames:
    """A lazy sequence of images in `steps(transform=)`. Indexing it reads and decodes nothing.

    It takes a slice, an index array or a mask. An integer gives a Frames of one image, without the first dimension.
    `np.asarray(frames)` decodes. `field` describes the whole sequence.
    """

    def __init__(self, field: Field, column: Any, indices: Array, max_bytes: int):
        self.field, self._column, self._indices, self._max_bytes = field, column, indices, max_bytes

    def __repr__(self) -> str:
        return f"<tfrex.Frames shape={self.shape} dtype={self.dtype}>"

    @property
    def shape(self) -> Shape:
        return (*self._indices.shape, *self.field.value_shape)

    @property
    def dtype(self) -> "np.dtype[Any]":
        return self.field.numpy_dtype

    @property
    def is_single_image(self) -> bool:
        return not self._indices.ndim

    @property
    def is_present(self) -> Array:
        """False for a missing or empty frame."""
        return (get_value_sizes(self.to_column()) > 0).reshape(self._indices.shape)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator["Frames"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> "Frames":
        if isinstance(index, tuple) or self.is_single_image or (indices := np.asarray(self._indices[index])).ndim > 1:
            expected = "an integer, a slice, a 1-D index array or a mask, which selects whole frames"
            raise IndexError(f"Frames takes {expected}; found {index!r:.80}. np.asarray(frames) gives the pixels")
        return Frames(self.field, self._column, indices, self._max_bytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        decoder = ColumnDecoder(self.field, replace(self.field, outer=()), True, self._max_bytes)
        try:
            pixels = np.asarray(list(decoder.decode_rows(self._column, self._indices.ravel())), dtype or self.dtype)
        except RowError as error:
            raise RowError(0, f"frame {error.row}: {error.reason}", error.feature) from None
        return pixels[0] if self.is_single_image else pixels

    def resize(self, height: int, width: int) -> "Frames":
        """Return frames that are scaled to this size when they are decoded."""
        return Frames(replace(self.field, resize=(height, width)), self._column, self._indices, self._max_bytes)

    def with_mask(self, is_present: Array | bool) -> "Frames":
        """Return optional frames, which are missing where `is_present` is False."""
        column = concatenate_columns([self._column, create_empty_value()])
        indices = np.where(np.broadcast_to(is_present, self._indices.shape), self._indices, len(self._column))
        return Frames(replace(self.field, optional=True), column, indices, self._max_bytes)

    def to_column(self) -> Any:
        """Return the internal column of the encoded images."""
        return take_column(self._column, self._indices.ravel())
