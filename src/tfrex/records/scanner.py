"""Reads and verifies a file's frames in order, and either stops at corruption or resynchronizes after it."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from tfrex.concurrency.progress import ProgressCallback
from tfrex.errors import CorruptRecordError, ErrorCode, Gap, Hint, Message, Option
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.kernels.framing.frames import FRAME_OVERHEAD, HEADER_SIZE
from tfrex.records.block import BLOCK_BYTES
from tfrex.storage.files import CorruptStreamError, DataFile, Reader
from tfrex.storage.signatures import describe_content

MAX_RECORD_BYTES = 2 << 30
FIRST_READ_BYTES = 64 << 10  # Small, to minimize the time to the first record.
_EMPTY_BUFFER = np.empty(0, np.uint8)
_RECOVERY_HINT = (
    ". To keep the intact records, " + Hint("pass ", Option("on_corrupt", "skip"), " or ") + "run `tfrex repair`"
)


class FrameRun(NamedTuple):
    """Consecutive valid frames: their payloads, and the offset and record index of the first."""

    payloads: Spans
    offset: int
    record: int


class Scanner:
    """One pass over `file` from the frame at `offset`. `on_progress` counts stored bytes, before decompression."""

    def __init__(
        self,
        file: DataFile,
        reader: Reader,
        max_record_bytes: int = MAX_RECORD_BYTES,
        on_progress: ProgressCallback | None = None,
        offset: int = 0,
        record: int = 0,
        first_read: int = FIRST_READ_BYTES,
    ):
        self._file, self._reader, self._max_record_bytes, self._on_progress = (
            file,
            reader,
            max_record_bytes,
            on_progress,
        )
        self._buffer = _EMPTY_BUFFER  # Unconsumed bytes, starting at `_offset`.
        self._offset, self._record = offset, record
        self._file_size = file.size if file.compression == "none" else None
        self._read_size = first_read
        self._reported_offset = offset
        self._is_at_end = False
        self._stream_error: str | None = None  # Why a compressed stream ended early.
        self._rejected_bytes = 0

    def iter_runs(self, skip: bool = False) -> Generator[FrameRun | Gap, None, None]:
        """Yield runs of valid frames. Corruption raises CorruptRecordError, or with `skip` yields a Gap."""
        if self._file_size != self._offset:
            self._read_more(HEADER_SIZE)
        while self._offset != self._file_size:
            payloads = frames.scan_payloads(self._buffer, self._max_record_bytes)
            if len(payloads):
                run = FrameRun(payloads, self._offset, self._record)
                self._record += len(payloads)
                self._consume_bytes(payloads.nbytes + FRAME_OVERHEAD * len(payloads))
                yield run
                del run
            del payloads
            if self._read_rest_of_frame():
                continue
            if not len(self._buffer) and self._stream_error is None:
                return
            self._file.check_unchanged()
            start, (reason, is_skippable) = self._offset, self._diagnose_frame()
            if not skip:
                reason = reason + _RECOVERY_HINT if is_skippable else reason
                raise CorruptRecordError(reason, self._file.path, self._record, start)
            self._skip_corruption()
            if not len(self._buffer) and self._stream_error is not None:
                reason = reason if reason is self._stream_error else reason + f"; then {self._stream_error}"
                self._is_at_end, self._stream_error = False, None  # The reader resumes at the next gzip member.
            yield Gap(self._file.path, start, self._offset, reason)

    def _read_rest_of_frame(self) -> bool:
        """Read more if the buffer ends inside a frame that may be valid. Return whether any bytes were read."""
        length = frames.read_payload_length(self._buffer)
        if length is None:
            return len(self._buffer) < HEADER_SIZE and self._read_more(HEADER_SIZE)
        size = length + FRAME_OVERHEAD
        return (
            length <= self._max_record_bytes
            and len(self._buffer) < size
            and self._fits_in_file(size)
            and self._read_more(size)
        )

    def _fits_in_file(self, size: int) -> bool:
        return self._file_size is None or self._offset + size <= self._file_size

    def _fill_buffer(self, size: int) -> bool:
        while len(self._buffer) < size and self._read_more(size):
            pass
        return len(self._buffer) >= size

    def _read_more(self, target_size: int) -> bool:
        """Read once, toward `target_size` buffered bytes. Return whether any bytes were read."""
        buffered = len(self._buffer)
        if self._file_size is None:  # The length is untrusted, so the buffer grows with the bytes received.
            size = max(min(target_size + HEADER_SIZE, 8 * buffered), buffered + self._read_size)
        else:
            size = min(max(target_size + HEADER_SIZE, buffered + self._read_size), self._file_size - self._offset)
        if self._is_at_end or size <= buffered:
            self._is_at_end = True
            return False
        buffer = allocate_bytes(size)
        if buffered:
            buffer[:buffered] = self._buffer
        try:
            read_count = self._reader.read_into(buffer[buffered:], self._offset + buffered)
        except CorruptStreamError as error:
            read_count, self._stream_error = 0, str(error)
        self._buffer, self._is_at_end = buffer[: buffered + read_count], not read_count
        self._read_size = min(4 * self._read_size, BLOCK_BYTES)
        if self._on_progress is not None:
            position = getattr(self._reader, "raw_offset", self._offset + buffered + read_count)
            self._on_progress(max(0, position - self._reported_offset))
            self._reported_offset = max(position, self._reported_offset)
        return read_count > 0

    def _consume_bytes(self, size: int) -> None:
        self._buffer = self._buffer[size:]
        self._offset += size

    def _diagnose_frame(self) -> tuple[str, bool]:
        """Return why the frame at the start of the buffer is invalid, and whether skipping it could help."""
        buffered, length = len(self._buffer), frames.read_payload_length(self._buffer)
        if length is None and self._offset == 0 and (description := describe_content(self._buffer[:1024].tobytes())):
            compression_note = (
                "" if self._file.compression == "none" else f"under its {self._file.compression} compression "
            )
            return f"not a TFRecord file: {compression_note}it seems to be {description}", False
        if length is None and buffered >= HEADER_SIZE:
            explanation = ", so this is no TFRecord file or its start is damaged" if self._offset == 0 else ""
            return f"the checksum of the record's length does not match{explanation}", True
        if length is not None and length > self._max_record_bytes and self._fits_in_file(length + FRAME_OVERHEAD):
            reason = f"a record of {length:,} bytes exceeds " + Option("max_record_bytes", self._max_record_bytes)
            return Message(reason, "; increase the limit to read it", code=ErrorCode.RECORD_TOO_LARGE), False
        if length is not None and buffered >= length + FRAME_OVERHEAD:
            return "the checksum of the record's payload does not match", True
        if self._stream_error is not None:
            return self._stream_error, True
        if length is None:
            return f"truncated: the file ends {buffered} bytes into a record's header", True
        remaining = buffered if self._file_size is None else self._file_size - self._offset
        return f"truncated: the file ends {remaining:,} bytes into a record of {length + FRAME_OVERHEAD:,}", True

    def _skip_corruption(self) -> None:
        """Move to the next valid frame, or to the end of the file."""
        length = frames.read_payload_length(self._buffer)
        size = 0 if length is None else length + FRAME_OVERHEAD
        if length is not None and length > self._max_record_bytes and self._fits_in_file(size):
            self._skip_bytes(size)
        elif size and len(self._buffer) >= size and self._is_boundary(size):
            self._consume_bytes(size)  # A payload can contain frames, which are not records of this file.
        else:
            self._find_intact_frame()

    def _is_boundary(self, position: int) -> bool:
        self._fill_buffer(position + HEADER_SIZE)
        return len(self._buffer) == position or frames.read_payload_length(self._buffer[position:]) is not None

    def _skip_bytes(self, size: int) -> None:
        while size and self._fill_buffer(1):
            step = min(size, len(self._buffer))
            self._consume_bytes(step)
            size -= step

    def _find_intact_frame(self) -> None:
        self._skip_bytes(1)
        while self._fill_buffer(HEADER_SIZE):
            self._consume_bytes(frames.find_header(self._buffer))
            length = frames.read_payload_length(self._buffer)
            if length is None:
                continue
            size = length + FRAME_OVERHEAD
            if length > self._max_record_bytes or not self._fits_in_file(size) or not self._fill_buffer(size):
                self._consume_bytes(1)
                continue
            if len(frames.scan_payloads(self._buffer[:size], self._max_record_bytes)):
                return
            # Many valid headers with long, invalid payloads must not take quadratic time.
            self._rejected_bytes += size
            self._consume_bytes(1 if self._rejected_bytes < 16 * self._offset + (64 << 20) else size)
        self._consume_bytes(len(self._buffer))
