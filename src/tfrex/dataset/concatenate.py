"""Several Datasets as one."""

from collections.abc import Iterable

from tfrex.codec.decoders import MessageDecoder
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.operations.concatenation import ConcatenatedDecoder, ConcatenatedSource
from tfrex.operations.derived_decoder import DerivedDecoder


def concatenate(datasets: Iterable[Dataset]) -> Dataset:
    """Return a lazy Dataset of the rows of `datasets`, one after another. Their columns must have the same types."""
    if isinstance(datasets, Dataset | str):
        raise TypeError(f"concatenate needs a list of Datasets, found one {type(datasets).__name__}")
    parts = []
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"expected a Dataset from tfrex.open, found {type(dataset).__name__}")
        parts.append(get_parts(dataset))
    if not parts:
        raise ValueError("concatenate needs at least one Dataset, found none")
    messages = [part.decoder.message if isinstance(part.decoder, MessageDecoder) else None for part in parts]
    for index, part in enumerate(parts):
        if messages[index] is not messages[0] or part.error_handler != parts[0].error_handler:
            option = "on_decode_error" if messages[index] is messages[0] else "message"
            raise ValueError(f"dataset {index} and the first differ in {option}=; open them with the same value")
    has_messages = messages[0] is not None
    return Dataset(
        ConcatenatedSource([part.records for part in parts], shares_decoder=has_messages),
        parts[0].decoder if has_messages else DerivedDecoder(ConcatenatedDecoder, [part.decoder for part in parts]),
        f"concatenate({', '.join(part.label for part in parts)})",
        parts[0].error_handler,
    )
