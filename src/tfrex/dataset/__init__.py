"""The Dataset: a record source combined with a decoder."""
