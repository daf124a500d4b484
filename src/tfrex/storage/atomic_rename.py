"""Replaces one set of files with another, and restores the old set if any step fails."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import escape_text, redact_credentials
from tfrex.storage.stores import Store

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_concurrently(store: Store, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items`, with up to `store.concurrency` concurrent calls."""
    with closing(ordered_map(function, items, store.concurrency)) as results:
        return list(results)


def replace_files(
    store: Store, moves: Mapping[str, str], old_paths: Sequence[str], sidecar_paths: Sequence[str], backup_prefix: str
) -> None:
    """Rename each key of `moves` to its value, and delete `old_paths` and `sidecar_paths`, which need not exist.

    The old files are first renamed to backups, so a reader never sees old and new files together. If they cannot be
    restored after a failure, the OSError lists the backups.
    """
    targets = list(moves.values())
    is_single_step = len(targets) == 1 and targets == list(old_paths) and store.has_atomic_replace
    candidates = [*sidecar_paths, *(() if is_single_step else old_paths)]
    files = run_concurrently(store, store.get_file, candidates)
    backups = {
        path: store.join(os.path.dirname(path), f"{backup_prefix}{index}.old")
        for index, path in enumerate(candidates)
        if files[index] is not None
    }
    started_backups: dict[str, str] = {}
    started_targets: list[str] = []

    def back_up_file(path: str) -> None:
        started_backups[path] = backups[path]
        store.rename(path, backups[path])

    def publish_file(source: str) -> None:
        if not is_single_step:  # Otherwise the target is a complete file, old or new, whatever happens.
            started_targets.append(moves[source])
        store.rename(source, moves[source])

    try:
        run_concurrently(store, back_up_file, backups)
        run_concurrently(store, publish_file, moves)
    except BaseException as error:
        if (recovery_steps := _roll_back(store, started_targets, started_backups)) is None:
            raise
        message = f"the write failed, and so did its rollback. To restore the previous state: {recovery_steps}"
        if not isinstance(error, Exception):
            error.add_note(message)
            raise
        raise OSError(f"{message}. The first error was: {error}") from error
    try:
        for directory in {os.path.dirname(path) for path in old_paths}:
            store.sync_directory(directory)
        remaining = _try_each(store, store.remove, backups.values())
    except KeyboardInterrupt:  # The new set is complete, and the hidden backups would otherwise remain.
        _try_each(store, store.remove, backups.values())
        raise
    if remaining:
        listed = ", ".join(_describe_path(store, path) for path in remaining)
        raise OSError(f"the new output is complete, but these old files could not be deleted: {listed}")


def _roll_back(store: Store, targets: Sequence[str], backups: Mapping[str, str]) -> str | None:
    """Return None if the old state is restored, or else the steps that remain.

    Each step checks what exists: Ctrl-C can come just after a rename, and an object store's can stop after the copy.
    """

    def remove_target(path: str) -> None:
        if store.get_file(path) is not None:
            store.remove(path)

    def restore_file(path: str) -> None:
        if store.get_file(backups[path]) is not None:
            if store.get_file(path) is None:
                store.rename(backups[path], path)
            else:
                store.remove(backups[path])

    new_files = _try_each(store, remove_target, targets)
    # Restoring old files beside a new one could give a set that looks complete.
    old_files = list(backups) if new_files else _try_each(store, restore_file, backups)
    steps = [f"delete {_describe_path(store, path)}" for path in new_files]
    steps += [f"rename {_describe_path(store, backups[path])} to {_describe_path(store, path)}" for path in old_files]
    return "; ".join(steps) or None


def _try_each(store: Store, function: Callable[[str], None], paths: Iterable[str]) -> list[str]:
    """Call `function` on every path, whatever fails, and return the paths for which it failed."""

    def get_failed_path(path: str) -> str | None:
        try:
            function(path)
        except FileNotFoundError:
            pass
        except Exception:  # Each store's client library has its own exception types.
            return path
        return None

    return list(filter(None, run_concurrently(store, get_failed_path, paths)))


def _describe_path(store: Store, path: str) -> str:
    return escape_text(redact_credentials(store.get_url(path)))
