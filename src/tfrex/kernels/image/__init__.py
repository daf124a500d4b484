"""Pixel loops: JPEG and PNG decoding, and resampling."""
