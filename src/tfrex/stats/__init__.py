"""The accumulators, results and formatting of `tfrex stats`, which the viewer uses too."""
