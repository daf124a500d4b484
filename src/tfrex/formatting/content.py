"""Content type detection for bytes values. The result is only displayed: no decoding depends on it."""

import io
import wave
import zlib
from typing import NamedTuple

from tfrex.errors import RowError, escape_text
from tfrex.formatting.quantities import format_count, format_size
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.decoder import discover_columns
from tfrex.storage.signatures import GZIP_MAGIC, detect_image_format, starts_like_zlib

_PROBE_BYTES = 4096
_CHANNEL_NAMES = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}


class ContentInfo(NamedTuple):
    """`kind` is "empty", "text", "image", "tensor", "example", "audio", "compressed" or "binary".

    `label` is what the values of one feature have in common, such as "JPEG image", and `detail` is this value's own,
    such as "640x480 RGB". Neither quotes the value. Only an image that was recognised has a `media_type`.
    """

    kind: str
    label: str
    size: int
    detail: str = ""
    media_type: str | None = None
    shape: tuple[int, ...] = ()  # A tensor's, or an image's height and width.

    @property
    def summary(self) -> str:
        """One line, such as "JPEG image, 640x480 RGB, 51.2 kB"."""
        return ", ".join(filter(None, [self.label, self.detail, format_size(self.size) if self.size else ""]))


def identify_content(data: bytes) -> ContentInfo:
    """Detect the content type of `data`. Text is UTF-8 with no control characters except tab, CR and LF."""
    if not data:
        return ContentInfo("empty", "empty", 0)
    if Spans.of([data]).find_non_text(allow_controls=False) < 0:
        return ContentInfo("text", "text", len(data))
    for detect in (_detect_image, _detect_tensor, _detect_audio, _detect_example, _detect_compressed):
        if (content := detect(data)) is not None:
            return content
    return ContentInfo("binary", "binary", len(data))


def format_preview(data: bytes, width: int = 80) -> str:
    """Return one terminal-safe line: text in quotes, truncated to `width` characters, or else a summary."""
    content = identify_content(data)
    if content.kind in ("text", "empty"):
        text = data[: 4 * width + 4].decode(errors="ignore")  # The slice may end inside a character.
        return f'"{escape_text(text[:width])}"' + (f"... ({format_size(len(data))})" if len(text) > width else "")
    if content.kind == "binary":
        return f"<{content.summary}: {data[:8].hex(' ')}{' ...' if len(data) > 8 else ''}>"
    return f"<{content.summary}>"


def _detect_image(data: bytes) -> ContentInfo | None:
    if detect_image_format(data) is None:  # Most values are not images, and Pillow is slow to import.
        return None
    from tfrex.codec.encodings.images import probe_image

    if (image := probe_image(data)) is None or not image.width or not image.height:
        return None
    name = "WebP" if image.format == "webp" else image.format.upper()
    detail = f"{image.width}x{image.height} {'16-bit ' * (image.dtype == 'uint16')}{_CHANNEL_NAMES[image.channels]}"
    detail += f", {image.frames:,} frames" if image.frames > 1 else ""
    return ContentInfo("image", f"{name} image", len(data), detail, f"image/{image.format}", image.size)


def _detect_tensor(data: bytes) -> ContentInfo | None:
    if data[0] != 0x08:
        return None
    from tfrex.codec.encodings.tensors import probe_tensor

    tensor = probe_tensor(data)
    return tensor and ContentInfo(
        "tensor", f"{tensor.dtype} tensor", len(data), f"shape {tensor.shape}", None, tensor.shape
    )


def _detect_audio(data: bytes) -> ContentInfo | None:
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    try:
        with wave.open(io.BytesIO(data)) as audio:
            rate = audio.getframerate()
            detail = f"{audio.getnframes() / rate:.2f} s, {rate:,} Hz, {format_count(audio.getnchannels(), 'channel')}"
    except (EOFError, RuntimeError, ZeroDivisionError, wave.Error):  # The module reads only integer samples.
        detail = ""
    return ContentInfo("audio", "WAV audio", len(data), detail)


def _detect_example(data: bytes) -> ContentInfo | None:
    if data[0] not in b"\x0a\x12":
        return None
    try:
        columns = discover_columns(Spans.of([data]))
    except RowError:
        return None
    if not any(column.present and column.key for column in columns):
        return None
    label = "SequenceExample" if any(column.steps is not None for column in columns) else "Example"
    return ContentInfo("example", f"serialized {label}", len(data), format_count(len(columns), "feature"))


def _detect_compressed(data: bytes) -> ContentInfo | None:
    name = "gzip" if data.startswith(GZIP_MAGIC) else "zlib" if starts_like_zlib(data) else None
    if name is None:
        return None
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        inflated = inflater.decompress(data[:_PROBE_BYTES], _PROBE_BYTES)
    except zlib.error:
        return None
    # One pair of bytes in a thousand is a valid zlib header, so a short value must be a whole stream.
    is_stream = inflater.eof or len(inflated) == _PROBE_BYTES or len(data) > _PROBE_BYTES
    return ContentInfo("compressed", f"{name} stream", len(data)) if is_stream else None
