"""Sample another process's GIL: `python gil_sampler.py DESCRIPTOR ADDRESS`, started by `serial_share`.

`DESCRIPTOR` is an inherited file descriptor of that process's memory, and `ADDRESS` is its GIL's `locked` flag. This
prints a line when it is ready, samples until stdin closes, and prints the share of samples in which the flag was set.
"""

import os
import select
import sys

_SAMPLE_INTERVAL_SECONDS = 0.0001


def main(descriptor: int, address: int) -> None:
    print("ready", flush=True)
    samples = []
    while True:
        samples.append(any(os.pread(descriptor, 4, address)))
        if select.select([sys.stdin], [], [], _SAMPLE_INTERVAL_SECONDS)[0]:
            break
    print(sum(samples) / len(samples))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
