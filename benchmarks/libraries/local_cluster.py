"""Start Ray and Spark locally, with only a loopback interface. The tests use this module too.

By default Ray queries cloud metadata addresses and listens on the external address. Several settings disable that, and
the network namespace also covers any behaviour that a later release adds.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.environments import Environment
from benchmarks.paths import ROOT
from benchmarks.tables import UnsupportedError

# tfrex and its peers both run in this environment. Ray's own reader and writer need TensorFlow and crc32c.
CLUSTER = Environment(
    "cluster",
    ("ray[data]==2.61.*", "pyspark==4.3.*", "tensorflow-cpu==2.21.0", "crc32c", f"tfrex @ {ROOT.as_uri()}"),
)


class NotIsolatedError(RuntimeError):
    """The process has a network interface other than loopback, and cannot enter a new namespace."""


def is_isolated() -> bool:
    if sys.platform != "linux":
        return False
    # A kernel with tunnel modules adds their devices to every namespace, so ignore devices that are down.
    names = [name for _, name in socket.if_nameindex()]
    if names != ["lo"]:
        link_list = subprocess.run(["ip", "-brief", "link", "show", "up"], capture_output=True, text=True, check=True)
        names = [line.split()[0] for line in link_list.stdout.splitlines()]
    return names == ["lo"]


def wrap_in_namespace(command: list[str]) -> list[str]:
    """Return `command` wrapped to run in a new network namespace."""
    user_options = [] if sys.platform != "linux" or os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", "--net", *user_options, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotIsolatedError(
            "needs a network namespace: Linux, `unshare`, `ip`, and permission to run them"
        ) from error
    return [*prefix, *command]


def restart_in_namespace() -> None:
    """Re-execute this candidate's process in a network namespace. Call it before the first measurement."""
    if not is_isolated():
        try:
            command = wrap_in_namespace([sys.executable, *sys.orig_argv[1:]])
        except NotIsolatedError as error:
            raise UnsupportedError(str(error)) from error
        # The copy of tfrex installed in the environment may be outdated.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": str(ROOT / "src")})


def _require_isolation() -> None:
    if not is_isolated():
        raise NotIsolatedError("Ray and Spark are started only in a network namespace that has nothing but loopback")


def start_ray(home: str | Path, core_count: int):
    """Start Ray and return the `ray` module, which must not be imported yet. `home` is an empty directory."""
    _require_isolation()
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its settings on import, so it must not be imported before this")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Disables Ray's cloud provider detection.
    os.environ |= {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray replaces 127.0.0.1 with the external address.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    import ray

    ray.init(
        address="local",
        num_cpus=core_count,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=2 << 30,
        logging_level="ERROR",
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray


def start_spark(directory: str | Path, master: str):
    _require_isolation()
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost", "PYSPARK_PYTHON": sys.executable}
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.sql.warehouse.dir": str(directory),
        "spark.sql.shuffle.partitions": "2",
    }
    return SparkSession.builder.master(master).config(map=settings).getOrCreate()
