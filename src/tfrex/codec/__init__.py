"""Conversion between stored value lists and columns: decoders, feature encoders, encodings and Arrow."""
