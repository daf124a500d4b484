"""The sampler interface through which trainers control a DataLoader."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from tfrex.loader.loader import Loader


@dataclass
class _Iteration:
    batch_index: int = 0
    batches: Generator[object, None, None] | None = None


class LoaderSampler:
    """Serves as a Loader's `sampler` and `batch_sampler`.

    Lightning and the Hugging Face Trainer call its `set_epoch`. `accelerate.skip_first_batches` builds a new DataLoader
    from `dataset`, `batch_sampler` and `collate_fn`, and discards the first index lists. The lists are empty, so that
    DataLoader reads no rows. Its first call of `fetch_batch` reveals how many were discarded, and starts a pass there.
    """

    def __init__(self, loader: Loader, iterate_from: Callable[[int], Generator[object, None, None]]):
        self._loader, self._iterate_from = loader, iterate_from
        self._iteration: _Iteration | None = None

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        iteration, batch_count = _Iteration(), len(self)
        try:
            while iteration.batches is not None or iteration.batch_index <= batch_count:
                self._iteration = iteration
                yield []
                iteration.batch_index += 1
        finally:
            self._iteration = None

    def fetch_batch(self, rows: list[object]) -> object:
        """Return the next batch. After the last, StopIteration ends the DataLoader's iteration."""
        iteration = self._iteration
        if rows or iteration is None:
            raise TypeError("a tfrex Loader's collate_fn works only together with its batch_sampler; use transform=")
        if iteration.batches is None:
            iteration.batches = self._iterate_from(iteration.batch_index)
        return next(iteration.batches)
