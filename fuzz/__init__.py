"""Coverage-guided fuzzing of tfrex's parsers and its encoder, under AddressSanitizer and UBSan.

`make fuzz` runs every target in fuzz/targets. A target is a module with:

- `check_input(data)`, which raises if tfrex handles the input incorrectly;
- `generate_seeds()`, which returns the initial corpus;
- `MAX_BYTES`, the maximum input size;
- optionally `mutate_input(data, random, mutate_bytes)`, a mutator that preserves the input's structure.

Targets need no fuzzer, so the tests run them too.
"""
