"""Spark on this machine, against its own Parquet reader and writer on the same rows."""

import time
from dataclasses import replace

from benchmarks.libraries.local_cluster import CLUSTER, restart_in_namespace, start_spark
from benchmarks.process import CORE_COUNT, create_temp_directory
from benchmarks.tables import Candidate, LimitChecks, Measurement
from benchmarks.timing import check_count
from benchmarks.workloads import TABULAR


def measure_rates(workload):
    restart_in_namespace()
    spark = start_spark(create_temp_directory(), f"local[{CORE_COUNT}]")
    import tfrex.spark

    tfrex.spark.register(spark)
    directories = {"tfrex": str(workload.directory), "parquet": create_temp_directory()}
    spark.read.load(directories["tfrex"], "tfrex").write.save(directories["parquet"], "parquet", "overwrite")
    rows = spark.read.parquet(directories["parquet"])
    check_count(rows.count(), workload.record_count)

    def measure_rate(label, action):
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - start)
        return Measurement(label, workload.record_count / min(seconds), "records per second")

    for name, directory in directories.items():
        output = create_temp_directory()
        yield measure_rate(f"read {name}", lambda: spark.read.load(directory, name).write.save(None, "noop", "append"))  # noqa: B023
        yield measure_rate(f"copy parquet to {name}", lambda: rows.write.save(output, name, "overwrite"))  # noqa: B023
    spark.stop()


TABLES = [
    LimitChecks(
        "Spark",
        "With Spark already started. A read lists the files, infers the schema, and sends every column to the `noop` "
        "sink. Parquet is read and written inside the JVM, and TFRecord in Python workers.",
        [replace(TABULAR, record_count=1 << 19)],
        [Candidate("Spark", measure_rates, CLUSTER)],
    )
]
