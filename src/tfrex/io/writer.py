"""`TFRecordWriter`, which writes in place as TensorFlow does. `tfrex.Writer` is the atomic writer."""

import os
import weakref
import zlib
from dataclasses import dataclass
from typing import IO, Any, Self

import numpy as np
from isal import isal_zlib

from tfrex.concurrency.locks import Lock
from tfrex.errors import TFRecordError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.storage.stores import LocalStore, find_store

_COMPRESSION_NAMES: dict[object, str] = {"ZLIB": "ZLIB", 1: "ZLIB", "GZIP": "GZIP", 2: "GZIP"}
_BUFFER_BYTES = 256 << 10
_FRAME_BYTES = 16
_FAST_LEVEL = 2
_GZIP_WRAPPER = 16  # Added to the window's bits.


@dataclass
class TFRecordOptions:
    """`compression_type` is "GZIP", "ZLIB", or "" or None. The buffer sizes and `flush_mode` are ignored.

    As in TensorFlow, the zlib settings apply only with a `compression_type`. Setting one selects zlib, which produces
    the same file as TensorFlow. Otherwise a faster compressor is used.
    """

    compression_type: str | int | None = None
    flush_mode: int | None = None
    input_buffer_size: int | None = None
    output_buffer_size: int | None = None
    window_bits: int | None = None
    compression_level: int | None = None
    compression_method: int | None = None
    mem_level: int | None = None
    compression_strategy: int | None = None

    def __post_init__(self) -> None:
        self.get_compression_type_string(self.compression_type)

    @classmethod
    def get_compression_type_string(cls, options: object) -> str:
        if isinstance(options, TFRecordOptions):
            return cls.get_compression_type_string(options.compression_type)
        if options and options not in _COMPRESSION_NAMES:
            raise ValueError(f'compression_type must be "GZIP", "ZLIB", "" or None; found {options!r}')
        return _COMPRESSION_NAMES.get(options, "")


class TFRecordWriter:
    """Writes serialized records straight to a path or URL, replacing what is there.

    `options` is a TFRecordOptions or a compression type. A writer that is dropped, or left open at exit, is closed.
    """

    def __init__(self, path: str | os.PathLike[str], options: Any = None):
        compressor = _create_compressor(options if hasattr(options, "compression_type") else TFRecordOptions(options))
        store, location = find_store(path)
        stream = open(location, "wb") if isinstance(store, LocalStore) else store.create(location)  # noqa: SIM115
        self._file = _RecordFile(stream, compressor)
        self._free_bytes = _BUFFER_BYTES
        self._finalizer = weakref.finalize(self, _close_unless_forked, self._file, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, record: bytes | bytearray | str) -> None:
        if type(record) is not bytes:
            record = _to_bytes(record)
        self._file.pending_records.append(record)
        self._free_bytes -= len(record) + _FRAME_BYTES
        if self._free_bytes < 0:
            self._file.write_pending()
            self._free_bytes = _BUFFER_BYTES

    def flush(self) -> None:
        """Make the records so far readable by others."""
        self._file.flush()

    def close(self) -> None:
        self._free_bytes = 0  # Makes the next write reach the file, which raises.
        if self._finalizer.detach():
            self._file.close()


class _RecordFile:
    """The state that the finalizer needs to close a TFRecordWriter after it is garbage collected."""

    def __init__(self, stream: IO[bytes], compressor: Any):
        self.pending_records: list[bytes] = []
        self._stream, self._compressor = stream, compressor
        self._has_failed = False
        self._lock = Lock()

    def write_pending(self) -> None:
        with self._lock:
            records = self.pending_records[:]
            del self.pending_records[: len(records)]  # Other threads may have added more.
            if self._stream.closed:
                raise TFRecordError("the writer is closed")
            if self._has_failed:
                raise TFRecordError("an earlier write failed, so the file is incomplete")
            self._has_failed = True  # Reset only when these records are written.
            framed = frames.frame_payloads(Spans.of(records)).data
            self._write(framed if self._compressor is None else self._compressor.compress(framed))

    def flush(self) -> None:
        with self._lock:
            self.write_pending()
            if self._compressor is not None:
                self._write(self._compressor.flush(zlib.Z_SYNC_FLUSH))

    def close(self) -> None:
        with self._lock, self._stream:
            self.write_pending()
            if self._compressor is not None:
                self._write(self._compressor.flush())

    def _write(self, data: bytes | memoryview) -> None:
        self._has_failed = True
        self._stream.write(data)
        self._stream.flush()  # A forked child would write whatever stayed in the stream's buffer a second time.
        self._has_failed = False


def _close_unless_forked(file: _RecordFile, process_id: int) -> None:
    if os.getpid() == process_id:
        file.close()


def _to_bytes(record: object) -> bytes:
    if isinstance(record, np.ndarray) and record.dtype == object and not record.ndim:
        record = record.item()
    if not isinstance(record, bytes | bytearray | str):
        raise TypeError(f"expected bytes, such as SerializeToString() gives; found {type(record).__name__}")
    return record.encode() if isinstance(record, str) else bytes(record)


def _create_compressor(options: TFRecordOptions) -> Any:
    if not (compression := TFRecordOptions.get_compression_type_string(options.compression_type)):
        return None
    options_by_name = {
        "level": options.compression_level,
        "method": options.compression_method,
        "memLevel": options.mem_level,
        "strategy": options.compression_strategy,
    }
    settings: dict[str, Any] = {name: value for name, value in options_by_name.items() if value is not None}
    window = (options.window_bits or zlib.MAX_WBITS) % _GZIP_WRAPPER + _GZIP_WRAPPER * (compression == "GZIP")
    if not settings and options.window_bits is None:
        return isal_zlib.compressobj(_FAST_LEVEL, wbits=window)
    return zlib.compressobj(**{"memLevel": 9, **settings}, wbits=window)
