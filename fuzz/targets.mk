# Checks that need more than Python. On Debian:
#   fuzz, test-sanitized   clang
#   test-arm               gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
#   test-packages          git
.PHONY: fuzz test-sanitized test-arm test-packages

# For a brief run: make fuzz ARGS="--seconds 10"
fuzz: $(VENV)/.group-test $(VENV)/.group-fuzz
	$(BIN)/python -m fuzz $(ARGS)

test-sanitized: $(VENV)/.group-test $(VENV)/.group-fuzz
	$(BIN)/python -m fuzz.sanitized -m pytest --capture=sys -m "not partner" $(or $(ARGS),tests/kernels tests/encodings tests/image tests/faults/test_damage.py)

# In the second build the header assumes the CRC instruction at compile time, as on Apple silicon.
test-arm:
	mkdir -p .fuzz
	set -e; for flags in -march=armv8-a -march=armv8-a+crc; do \
		aarch64-linux-gnu-gcc -O3 -Wall -Wextra -Werror -static $$flags -Isrc/tfrex/kernels/framing fuzz/crc32c_check.c -o .fuzz/crc32c-arm; \
		qemu-aarch64 -cpu cortex-a72 .fuzz/crc32c-arm; \
	done

test-packages: $(VENV)/.group-packaging
	$(BIN)/python packaging/check.py $(ARGS)
