"""GZIP and ZLIB: detection, sequential and seekable decompression, and compression."""
