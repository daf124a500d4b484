"""Identifies a file format from the first bytes of a file or value."""

import re

GZIP_MAGIC = b"\x1f\x8b\x08"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"

# Regular expressions, by the format's usual file suffix.
IMAGE_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": PNG_MAGIC[:4],  # A transfer in text mode alters the remaining bytes.
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyp(?:hei[cx]|mif1)",
    "jp2": rb"\0\0\0\x0cjP  ",
    "ppm": rb"P[356]\s+[#0-9]",
}
_IMAGE_PATTERN = re.compile(
    b"|".join(b"(?P<%s>%s)" % (suffix.encode(), pattern) for suffix, pattern in IMAGE_SIGNATURES.items()), re.DOTALL
)
_IMAGE_NAMES: dict[str | None, str] = {"jpg": "a JPEG image", "png": "a PNG image"}
_TEXT_DESCRIPTION = "text; if it is CSV or JSON Lines, `tfrex convert` turns it into a TFRecord"
_SIGNATURES = (
    (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to fetch the data"),
    (b"/annex/objects/", "a git-annex pointer; run `git annex get` to fetch the data"),
    (b"PK\x03\x04", "a zip archive; extract it first"),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive; extract it first"),
    (b"\x28\xb5\x2f\xfd", "compressed again with Zstandard; decompress it once first"),
    (b"\xfd7zXZ\0", "compressed with xz; decompress it first"),
    (b"BZh", "compressed again with bzip2; decompress it once first"),
    (GZIP_MAGIC, "compressed twice with gzip; decompress it once first"),
    (b"PAR1", "a Parquet file; `tfrex convert` turns it into a TFRecord"),
    (b"ARROW1", "an Arrow file; read it with pyarrow and pass the table to tfrex.write"),
    (b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "a Riegeli or ArrayRecord file"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x93NUMPY", "a NumPy file"),
    (b"%PDF", "a PDF document"),
)


def detect_image_format(head: bytes) -> str | None:
    """Return the key of `IMAGE_SIGNATURES` that `head` matches, or None."""
    match = _IMAGE_PATTERN.match(head)
    return match.lastgroup if match else None


def starts_like_zlib(head: bytes) -> bool:
    return len(head) >= 2 and head[0] & 0x8F == 0x08 and not head[1] & 0x20 and int.from_bytes(head[:2]) % 31 == 0


def describe_content(head: bytes) -> str | None:
    """Return the likely format of a file that is not a TFRecord file, with a hint, or None if it is unknown."""
    for signature, description in _SIGNATURES:
        if head.startswith(signature):
            return description
    if image_name := _IMAGE_NAMES.get(detect_image_format(head)):
        return image_name
    if head[257:262] == b"ustar":
        return "a tar archive; extract it first"
    text = head[:1024].decode("utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    unprintable = sum(not (c.isprintable() or c in "\t\r\n") for c in text)
    if len(text) < 4 or unprintable or text.count("\ufffd") > 1 + len(text) // 10:
        return None
    if text.lstrip().lower().startswith(("<!doctype", "<html", "<head", "<?xml")):
        return "an HTML or XML page, perhaps from a failed download; fetch it again"
    return _TEXT_DESCRIPTION


def is_text(head: bytes) -> bool:
    return describe_content(head) is _TEXT_DESCRIPTION
