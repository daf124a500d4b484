"""One module per suite. The `benchmarks` docstring says how to add one."""
