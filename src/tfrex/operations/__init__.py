"""The record sources and decoders of `filter`, `map`, `select_columns` and `concatenate`."""
