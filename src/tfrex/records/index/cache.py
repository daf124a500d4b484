"""The per-user cache of indexes and inferred schemas. A missing or corrupt entry is rebuilt."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tfrex.storage.files import DataFile, LocalFile

MAX_CACHE_BYTES = 8 << 30
_MIN_MMAP_BYTES = 256 << 10
_MIN_LOCKED_BYTES = 64 << 20  # Local bytes. A shorter pass takes about as long as importing filelock.
_ENTRY_SUFFIX = ".tfrex-cache"
_LOCK_SUFFIX = ".tfrex-lock"
_SECONDS_PER_DAY = 86400
_bytes_since_eviction = 0


def get_cache_directory() -> str:
    if configured := os.environ.get("TFREX_CACHE"):
        return os.path.expanduser(configured)
    import platformdirs

    return platformdirs.user_cache_dir("tfrex")


def load_entry(key: str) -> bytes | memoryview | None:
    """Return the bytes stored under `key`, or None. Large entries are memory-mapped, with no open descriptor."""
    path = _get_entry_path(key)
    try:
        with open(path, "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            if hasattr(os, "getuid") and status.st_uid != os.getuid():
                return None
            if time.time() - status.st_mtime > _SECONDS_PER_DAY:  # Eviction uses this time.
                with suppress(OSError):
                    os.utime(path)
            if status.st_size < _MIN_MMAP_BYTES:
                return stream.readall()
        import pyarrow

        with pyarrow.memory_map(path) as mapped:
            return memoryview(mapped.read_buffer())
    except OSError:
        return None


def store_entry(key: str, data: bytes | bytearray) -> bool:
    """Store `data` under `key` atomically. Return whether that succeeded."""
    global _bytes_since_eviction
    directory = get_cache_directory()
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(_ENTRY_SUFFIX, ".", directory)
        try:
            with open(descriptor, "wb") as stream:
                stream.write(data)
            os.replace(temporary_path, _get_entry_path(key))
        except BaseException:
            os.unlink(temporary_path)
            raise
        _bytes_since_eviction += _estimate_disk_usage(len(data))
        _evict_if_due(directory)
    except OSError:
        return False
    return True


@contextmanager
def acquire_file_lock(key: str, files: Sequence[DataFile], wait: bool = True) -> Iterator[bool]:
    """Serialize a long pass over `files` across processes, so that later ones find its result in the cache.

    The lock is only an optimization, so a failure to acquire it is ignored. It is released if its process dies.
    The value is False only if `wait` is False and another process or thread holds the lock.
    """
    is_long_pass = any(file.is_remote for file in files) or sum(file.size or 0 for file in files) >= _MIN_LOCKED_BYTES
    may_proceed = True
    with ExitStack() as stack:
        if is_long_pass and all(file.is_named for file in files):
            from filelock import FileLock, Timeout

            path = _get_entry_path(key).removesuffix(_ENTRY_SUFFIX) + _LOCK_SUFFIX
            # RuntimeError: this thread holds the lock already, or the file system has no `flock`.
            with suppress(OSError, RuntimeError):
                os.makedirs(get_cache_directory(), mode=0o700, exist_ok=True)
                try:
                    lock = FileLock(path, mode=0o600, poll_interval=0.01, fallback_to_soft=False, blocking=wait)
                    stack.enter_context(lock)
                except Timeout:
                    may_proceed = False
        yield may_proceed


def is_cacheable(file: DataFile) -> bool:
    """Return whether results computed from `file` may be cached. Call it before reading the file.

    Timestamps have a limited resolution, so a second change within one tick would be undetectable. If the tick is
    short, this sleeps until it has passed.
    """
    if not isinstance(file, LocalFile):
        return file.is_named
    age = (time.time_ns() - file.changed_at) / 1e9
    if file.changed_at % 10**9 == 0:
        return age > 2
    if 0 <= age < 0.012:
        time.sleep(0.012 - age)
    return True


def _get_entry_path(key: str) -> str:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return os.path.join(get_cache_directory(), digest[:40] + _ENTRY_SUFFIX)


def _estimate_disk_usage(size: int) -> int:
    return max(size, 64 << 10)  # Counting small entries as large also caps their number.


def _evict_if_due(directory: str) -> None:
    """Remove the least recently used entries. Listing a large cache is slow, so this runs only periodically."""
    global _bytes_since_eviction
    timestamp_path = os.path.join(directory, ".swept")
    with suppress(FileNotFoundError):
        if _bytes_since_eviction < MAX_CACHE_BYTES // 256 and time.time() - os.stat(timestamp_path).st_mtime < 600:
            return
    _bytes_since_eviction = 0
    os.close(os.open(timestamp_path, os.O_WRONLY | os.O_CREAT, 0o600))
    os.utime(timestamp_path)
    entries = []
    for entry in os.scandir(directory):
        if entry.name.endswith((_ENTRY_SUFFIX, _LOCK_SUFFIX)):
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, _estimate_disk_usage(entry.stat().st_size), entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_CACHE_BYTES:
            with suppress(OSError):
                os.unlink(path)
