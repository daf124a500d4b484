"""Training input: the order of an epoch, its division among ranks, and prefetching."""
