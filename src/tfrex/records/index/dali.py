"""NVIDIA DALI's index format: one text line of an offset and a size for each record."""

import io

import numpy as np

from tfrex.errors import TFRecordError, escape_text
from tfrex.kernels.framing.frames import FRAME_OVERHEAD
from tfrex.records.index.file_index import FileIndex, InvalidIndexError
from tfrex.records.index.sidecar import compute_sample_digest
from tfrex.storage.files import DataFile
from tfrex.storage.stores import Store


def read_dali(file: DataFile, store: Store, name: str) -> FileIndex:
    """Read the DALI index `name`, whose records must cover the uncompressed `file` from start to end."""
    try:
        pairs = np.array(store.read_bytes(name).split(), "S20").astype(np.int64).reshape(-1, 2)
    except (ValueError, OverflowError):
        raise InvalidIndexError(f"{escape_text(name)}: a DALI index needs an offset and a size on each line") from None
    starts, sizes = pairs[:, 0].copy(), pairs[:, 1]
    index = FileIndex(starts, starts + sizes, "none", verified=False)
    has_valid_sizes = (sizes >= FRAME_OVERHEAD).all() and (sizes <= (file.size or 0)).all()
    is_contiguous = has_valid_sizes and not starts[:1].any() and (starts[1:] == index.stops[:-1]).all()
    if not (is_contiguous and index.matches_file(file) and compute_sample_digest(file, index) is not None):
        raise InvalidIndexError(
            f"{escape_text(name)} does not match {escape_text(file.path)}; omit dali_index, or write the index again"
        )
    return index


def format_dali(file: DataFile, index: FileIndex) -> bytes:
    if index.compression != "none":
        raise TFRecordError(f"{escape_text(file.path)} is compressed, and DALI's index suits only plain files")
    import pyarrow
    from pyarrow import csv

    columns = np.ascontiguousarray(index.starts), index.stops - index.starts
    arrays = [pyarrow.Array.from_buffers(pyarrow.int64(), len(index), [None, pyarrow.py_buffer(c)]) for c in columns]
    text, options = io.BytesIO(), csv.WriteOptions(include_header=False, delimiter=" ")
    csv.write_csv(pyarrow.table(arrays, ["offset", "size"]), text, options)
    return text.getvalue()
