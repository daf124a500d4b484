"""Marks iterables of batches. A batch is a plain dict, so only its iterable distinguishes it from a row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import NamedTuple, TypeGuard, TypeVar
from weakref import WeakKeyDictionary

_GeneratorT = TypeVar("_GeneratorT", bound=Generator[object, None, None])


class BatchLayout(NamedTuple):
    """The properties of a batch source that a writer needs.

    `schema` describes their columns, and is None after a transform. `is_padded` says whether they have padding rows,
    marked False in the column `_valid`. It is None for batches of unknown origin.
    """

    schema: Mapping[str, object] | None = None
    is_padded: bool | None = None


class BatchSource(ABC):
    """An iterable whose items `tfrex.write` takes as batches, not as rows."""

    @abstractmethod
    def __iter__(self) -> Iterator[object]: ...

    @abstractmethod
    def get_batch_layout(self) -> BatchLayout: ...


# The generators stay real generators, not wrappers, because Keras accepts no other iterator.
_marked_generators: WeakKeyDictionary[object, Callable[[], BatchLayout]] = WeakKeyDictionary()


def mark_batches(batches: _GeneratorT, get_layout: Callable[[], BatchLayout]) -> _GeneratorT:
    """Mark a generator as a source of batches. `get_layout` is called only for writing, since it may infer a schema."""
    _marked_generators[batches] = get_layout
    return batches


def is_batch_source(data: object) -> TypeGuard[Iterable[object]]:
    return isinstance(data, BatchSource) or (isinstance(data, GeneratorType) and data in _marked_generators)


def get_batch_layout(source: object) -> BatchLayout:
    """Return the layout of a BatchSource or of a marked generator."""
    return source.get_batch_layout() if isinstance(source, BatchSource) else _marked_generators[source]()
