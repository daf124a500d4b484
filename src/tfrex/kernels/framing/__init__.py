"""TFRecord frames: checksums, scanning, row lookup and random access."""
