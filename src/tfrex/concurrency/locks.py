"""A lock that is safe across `fork` and pickling."""

import _thread
import os
import weakref


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that is unlocked in a forked child and in an unpickled copy.

    `with` must call the C methods directly: Ctrl-C inside a Python `__enter__` or `__exit__` leaves a lock acquired.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _reset_locks() -> None:
    for lock in list(_locks):
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
