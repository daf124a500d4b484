"""Distinguishes a corrupt JPEG from one with harmless defects.

libjpeg reports both as warnings. Pillow ignores every warning and fills in the missing pixels. simplejpeg stops at the
first warning, so a harmless one can hide a later one.
"""

import io
import re

import simplejpeg  # type: ignore[import-untyped]
from PIL import JpegImagePlugin

START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_START_OF_SCAN, _APP0, _APP14 = 0xDA, 0xE0, 0xEE
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SEQUENTIAL_SCAN_PARAMETERS = b"\x00\x3f\x00"
# A marker that is followed by a length. Stuffed zeros, fill bytes and restart markers are part of the scan data.
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_ZERO_RUN = bytes(64)
_MAX_FINAL_ZERO_BYTES = 2  # That valid scan data is assumed to end with.
_FILLER = bytes(range(1, 255, 5))


def check_jpeg_integrity(data: bytes) -> None:
    """Raise ValueError if some pixels would not come from the file. Stray bytes between segments are accepted."""
    header, scans = _split_normalized(data)
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(header + scans + _END_OF_IMAGE)[2] in ("CMYK", "YCCK")
    except (KeyError, ValueError):  # simplejpeg does not support the sampling factors.
        _check_scans_complete(header, scans)
        return
    try:
        simplejpeg.decode_jpeg(header + scans + _END_OF_IMAGE, "CMYK" if is_cmyk else "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        if "extraneous bytes" not in str(error):
            raise
        # Zeros are valid Huffman codes, so a zeroed range only makes the decoder finish before the data does.
        if _ZERO_RUN in scans.rstrip(b"\0"):
            raise ValueError("a range of its scan data is zeroed") from None
        # If the first warning is at the end marker, the decoder has read every scan without one.
        if "marker 0xd9" not in str(error) or scans.endswith(b"\0"):
            _check_scans_complete(header, scans)


def _split_normalized(data: bytes) -> tuple[bytes, bytes]:
    """Return the segments up to the first scan's data, without harmless defects, and the rest up to the end marker."""
    segments, offset, scan_offset, is_sequential = [START_OF_IMAGE], len(START_OF_IMAGE), None, False
    while marker := _SEGMENT_MARKER.search(data, offset):
        if marker[0] == _END_OF_IMAGE:
            return b"".join(segments), data[scan_offset or offset : marker.start()]
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if scan_offset is not None:
            continue
        code, segment = marker[0][1], data[marker.start() : offset]
        is_sequential |= code in _SEQUENTIAL_FRAMES
        if code == _START_OF_SCAN:
            scan_offset = offset
            if is_sequential:  # Some cameras write zeros here. Decoders warn, and ignore the values.
                segment = segment[:-3] + _SEQUENTIAL_SCAN_PARAMETERS
        if not _APP0 <= code <= _APP14:  # Application segments do not affect the entropy decoding.
            segments.append(segment)
    raise ValueError("it is truncated: there is no end-of-image marker")


def _check_scans_complete(header: bytes, scans: bytes) -> None:
    """Complete scans decode to the same pixels whatever bytes follow them. Trailing zeros do not count as data."""
    scans = scans[: len(scans.rstrip(b"\0")) + _MAX_FINAL_ZERO_BYTES]
    files = (io.BytesIO(header + scans + suffix + _END_OF_IMAGE) for suffix in (b"", _FILLER))
    pixels, pixels_with_filler = (JpegImagePlugin.JpegImageFile(file).tobytes() for file in files)
    if pixels != pixels_with_filler:
        raise ValueError("its scan data is truncated or ends in zeroed bytes")
