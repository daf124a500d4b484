"""Measure tfrex against its peers, and print the results with the project's minimums and targets.

Run it from the repository's root, with a Python that has tfrex installed:

    python -m benchmarks                            # every suite
    python -m benchmarks rows --workload tabular    # one row of one suite
    python -m benchmarks rows --only tfrex          # against the peers' last saved results
    python -m benchmarks rows --quick               # an eighth of the records, and untuned peers
    python -m benchmarks scaling --scale 0.5        # half of the records; this suite needs no peers
    python -m benchmarks.publish                    # copy the saved results into docs/performance.md and the chart
    python -m benchmarks --variant 1                # other feature names, sizes and key orders

Data, the peers' virtual environments and the results (JSON) are kept in `.bench/`. To use an interpreter that already
has a peer, name it in `TFREX_BENCH_<ENVIRONMENT>`, as in `TFREX_BENCH_TENSORFLOW=.venv/bin/python`.

Adding a suite
--------------
A suite is one file in `benchmarks/suites/` that defines `TABLES`, a list of `Comparison` and `LimitChecks`. The
file's name is the suite's name, and nothing else needs an edit:

    from benchmarks.environments import TENSORFLOW
    from benchmarks.libraries.counting import count_rows
    from benchmarks.tables import Candidate, Comparison
    from benchmarks.workloads import TINY

    def prepare_tfrex(workload):
        import tfrex                                # Setup is not timed.
        return lambda: count_rows(tfrex.read_records(workload.paths))

    def prepare_tensorflow(workload, buffer_size):
        import tensorflow as tf
        dataset = tf.data.TFRecordDataset(workload.paths, buffer_size=buffer_size)
        return lambda: count_rows(dataset)

    TABLES = [
        Comparison(
            "Raw records",
            "What is measured, in a sentence or two.",
            targets={TINY: (10, 20)},               # Minimum and target, as multiples of the fastest peer's rate.
            subject=Candidate("tfrex", prepare_tfrex),
            peers=[Candidate("tf.data", prepare_tensorflow, TENSORFLOW, {"buffer_size": [1 << 18, 1 << 22]})],
        )
    ]

Every candidate's process imports the suite's file, so its top level may import only NumPy, the standard library and
`benchmarks`. A suite can declare its own `Environment` and its own `Workload`; for data that is not a set of Example
shards, subclass `Workload` and override `generate`.
"""
