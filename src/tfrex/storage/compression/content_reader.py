"""Reads the uncompressed bytes of a file, sequentially or by ranges."""

import numpy as np

from tfrex.columns.types import Array
from tfrex.errors import TFRecordError, escape_text
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing.frames import read_payload_length
from tfrex.storage.compression.detection import detect_compression
from tfrex.storage.compression.stream_codecs import STREAM_CODECS, StreamDecompressor, detect_stream_codec
from tfrex.storage.files import HEAD_SIZE, DataFile, Reader


def open_content(file: DataFile, seekable: bool = False, until_corruption: bool = False) -> Reader:
    """Return a Reader of the uncompressed bytes of `file`.

    Pass `seekable` if random reads will follow, and `until_corruption` if the caller reads sequentially and stops at
    any corruption. The latter selects a faster inflater that records no seek points, except where those would save a
    download.
    """
    raw = file.open()
    try:
        # For a scan, this also starts the first request of a remote file that is being prefetched.
        if file.compression is None or (file.is_remote and not seekable):
            buffer = np.empty(HEAD_SIZE, np.uint8)
            compression = detect_compression(head := buffer[: raw.read_into(buffer, 0)].tobytes())
            if compression == "none" and read_payload_length(head) is None:
                compression = detect_stream_codec(file, raw, head) or compression
            file.compression = compression
        if file.compression == "none":
            return raw
        if file.compression in STREAM_CODECS:
            return StreamDecompressor(file.compression, raw)
        from tfrex.storage.compression.seekable_inflater import SeekableInflater
        from tfrex.storage.compression.sequential_inflater import SequentialInflater

        if until_corruption and file.size is not None and not (seekable and file.is_remote):
            return SequentialInflater(file, raw)
        return SeekableInflater(file, raw, seekable)
    except BaseException:
        raw.close()
        raise


def read_ranges(file: DataFile, starts: Array, stops: Array) -> Spans:
    """Read ascending ranges, each equal to or after the previous one. Nearby ranges are read as one."""
    with open_content(file, seekable=True) as reader:
        if file.compression in STREAM_CODECS:
            raise TFRecordError(
                f"{escape_text(file.path)} is compressed with {file.compression}, which can be read only in order; "
                "for random access, slices or a Loader, copy it with `tfrex reshard` first"
            )
        begins_request = np.empty(len(starts), bool)
        begins_request[0] = True
        np.greater(starts[1:] - stops[:-1], reader.cheap_gap, out=begins_request[1:])
        first_indexes = np.flatnonzero(begins_request)
        if len(first_indexes) == len(starts):
            request_starts, sizes = starts, stops - starts
            ends = sizes.cumsum()
            shifts = stops - ends
        else:
            request_starts, request_stops = starts[first_indexes], np.append(stops[first_indexes[1:] - 1], stops[-1])
            sizes = request_stops - request_starts
            ends = sizes.cumsum()
            shifts = (request_stops - ends)[begins_request.cumsum() - 1]
        buffer = allocate_bytes(int(ends[-1]))
        if reader.read_ranges(request_starts, sizes, buffer) < len(buffer):
            raise file.build_changed_error()
    return Spans.within(buffer, starts - shifts, stops - shifts)
