"""The notebook representation of a Dataset. It reads a few records, and never builds an index or infers a schema."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from tfrex.codec.decoders import Decoder, MessageDecoder
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import TFRecordError
from tfrex.operations.derived_decoder import DerivedDecoder
from tfrex.operations.filtering import FilteredSource
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import RecordSource
from tfrex.records.subset import Subset
from tfrex.stats.accumulators import StatsAccumulator, accumulate_block
from tfrex.viewer import pages
from tfrex.viewer.entries import PAYLOAD, ViewerRecord, iter_entries, take_within_budget
from tfrex.viewer.images import to_data_url

_SAMPLE_RECORDS = 256
_SAMPLE_BYTES = 2 << 20
_MAX_RECORD_BYTES = 64 << 20
_MAX_ROWS = 3
_MAX_FEATURES = 30


def notebook_html(dataset: Dataset) -> str:
    """Return an HTML table of the features, with histograms of a sample and the first values."""
    parts = get_parts(dataset)
    decoder: Any = parts.decoder
    columns = getattr(decoder, "columns", None)
    decoder = decoder if isinstance(decoder, Decoder) else decoder.resolved_decoder
    is_raw = isinstance(decoder, MessageDecoder)
    fields = {} if decoder is None or is_raw else decoder.schema.leaves()
    keys = {name: field.key or name for name, field in fields.items()}

    accumulator, entries, note = StatsAccumulator(), list[ViewerRecord](), ""
    try:
        if isinstance(parts.decoder, DerivedDecoder):
            raise TFRecordError("No rows are shown, since they may differ from the stored records.")
        for block in _iter_sample_blocks(parts.records):
            entries += islice(iter_entries([block], len(entries)), _MAX_ROWS - len(entries))
            accumulator.add(accumulate_block(block.payloads, None if fields else columns))
    except (TFRecordError, OSError) as error:
        note = str(error)
    stats = accumulator.get_result(0)
    keys = keys or {name: name for name in [*stats.features, *[PAYLOAD] * (stats.other_payloads is not None)]}
    return pages.render(
        "notebook.html",
        to_data_url,
        title=parts.label,
        total=_get_known_count(parts.records),
        stats=stats,
        keys=dict(list(keys.items())[:_MAX_FEATURES]),
        hidden=len(keys) - _MAX_FEATURES,
        fields=fields,
        labels={keys[name]: field.labels for name, field in fields.items() if field.labels},
        entries=entries,
        note=note,
        style=pages.read_static_file("notebook.css"),
    )


def _iter_sample_blocks(records: RecordSource) -> Iterator[Block]:
    if isinstance(records, FileSource):
        if records.is_one_pass:
            raise TFRecordError("No rows are shown, since this stream can be read only once.")
        # A separate source does not call the user's on_corrupt callback, or resynchronise after corruption.
        source = FileSource(records.files, "raise", min(records.max_record_bytes, _MAX_RECORD_BYTES), 1)
        rows = nbytes = 0
        with closing(source.scan()) as blocks:
            while rows < _SAMPLE_RECORDS and nbytes < _SAMPLE_BYTES and (block := next(blocks, None)) is not None:
                yield block.slice(0, min(len(block), _SAMPLE_RECORDS - rows))
                rows, nbytes = rows + len(block), nbytes + block.nbytes
    elif _is_indexed(records):
        first = np.arange(records.count(_SAMPLE_RECORDS))
        if len(first) and records.get_sizes(first[:1])[0] <= _MAX_RECORD_BYTES:
            yield take_within_budget(records, first, _SAMPLE_BYTES)
    else:
        raise TFRecordError("No rows are shown, since locating them could require a full scan.")


def _is_indexed(records: RecordSource) -> bool:
    """Whether any row can be read quickly. Seeking in a compressed file decompresses up to the offset."""
    if isinstance(records, Subset):
        return not isinstance(records, FilteredSource) and _is_indexed(records.parent)
    if not isinstance(records, FileSource) or not records.index_manager.has_all_indexes:
        return False
    return all(file.compression == "none" for file in records.files) or (records.total_size or 0) <= _SAMPLE_BYTES


def _get_known_count(records: RecordSource) -> int | None:
    is_counted = isinstance(records, FileSource) and not records.index_manager.needs_more_files(None)
    return records.count() if is_counted or _is_indexed(records) else None
