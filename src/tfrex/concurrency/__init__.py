"""The ordered thread pool, fork-safe locks and progress reporting."""
