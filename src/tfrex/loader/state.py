"""A Loader's position in the data, and its stored form. docs/architecture.md describes the versions."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tfrex.errors import TFRecordError
from tfrex.loader.schedule import Phase, Schedule, Shard, find_undelivered
from tfrex.loader.sources import RowSource

_STATE_VERSION = 2
_ORDER_VERSION = 2
_MAX_WORLD_SIZE = 1 << 20  # Of a saved state. Loading takes time in proportion to it.

_DATA_DIFFERENCES = {
    "files": "other files (their number, order, sizes or records differ); open the same files, in any store",
    "selection": "another selection of rows from these files; use the same split, slice, shard or take",
    "columns": "other columns of the steps, whose sizes determine the shuffle; use the same columns= and schema=",
}


class LoaderStateError(TFRecordError, ValueError):
    """A saved state is invalid, or belongs to other data or other settings."""


class EpochOrder(NamedTuple):
    """How an epoch is shuffled. `is_windowed` has an item for each Dataset, which is false for a global shuffle."""

    version: int
    is_windowed: tuple[bool, ...]


class Position(NamedTuple):
    """What all ranks have delivered. `Position(epoch)` is the start of an epoch.

    `phases` are the earlier parts of the epoch, which ran with another world size or batch size, and `batch` counts
    the batches since. `order` is the order of a restored epoch; None selects the default for the data.
    """

    epoch: int = 0
    batch: int = 0
    phases: tuple[Phase, ...] = ()
    order: EpochOrder | None = None

    def advance(self, batch_count: int) -> "Position":
        """Return the position after `batch_count` more batches of the same epoch."""
        return Position(self.epoch, self.batch + batch_count, self.phases, self.order)


@dataclass(frozen=True)
class LoaderSettings:
    batch_size: int
    shuffle: bool
    seed: int
    remainder: str
    shuffle_bytes: int


class StateSerializer:
    """Converts between positions and state dicts, for one source and its settings.

    `batching` describes the Loader's argument of that name. With it, the caller validates a state's batch counts.
    """

    def __init__(self, source: RowSource, settings: LoaderSettings, batching: dict[str, object] | None = None):
        self._source, self._settings, self._batching = source, settings, batching
        self._datasets = [dataset for dataset, _ in source.list_datasets()]
        self._default_order = EpochOrder(_ORDER_VERSION, tuple(dataset.needs_windows for dataset in self._datasets))

    def get_order(self, position: Position) -> EpochOrder:
        return position.order or self._default_order

    def save_state(self, position: Position, world_size: int) -> dict[str, object]:
        order = self.get_order(position)
        return {
            "version": _STATE_VERSION,
            "epoch": position.epoch,
            "batch": position.batch,
            "batch_size": self._settings.batch_size,
            "world_size": world_size,
            "phases": [list(phase) for phase in position.phases],
            "order_version": order.version,
            "windowed": "".join(f"{is_windowed:d}" for is_windowed in order.is_windowed),
            **self._get_fixed_settings(order),
            "data": dict(self._digests),
            "mix_counts": self._source.get_row_counts(),
        } | ({"batching": copy.deepcopy(self._batching)} if self._batching else {})

    def load_state(self, state: Mapping[str, object], world_size: int) -> Position:
        version = state.get("version") if isinstance(state, Mapping) else None
        if version not in (1, _STATE_VERSION):
            raise LoaderStateError(
                f"expected a dict from Loader.state_dict with a version from 1 to {_STATE_VERSION}, "
                f"found a {type(state).__name__} with version={version!r}"
            )
        if "num_batches" in state:
            raise _create_mismatch_error(f"num_batches={state['num_batches']!r}, and this loader has none; match it")
        order = self._load_version_1_order(state) if version == 1 else self._load_order(state)
        for name, expected in {"batching": self._batching, **self._get_fixed_settings(order)}.items():
            if state.get(name) != expected:
                raise _create_mismatch_error(f"{name}={state.get(name)!r}, and this loader has {expected!r}; match it")
        epoch = _validate_integer("epoch", state.get("epoch"), 0)
        *phases, current = self._load_phases(state, [] if version == 1 else state.get("phases"))
        if (current.world_size, current.batch_size) == (world_size, self._settings.batch_size):
            return Position(epoch, current.batch_count, tuple(phases), order)
        return Position(epoch, 0, (*phases, current) if current.batch_count else tuple(phases), order)

    def _get_fixed_settings(self, order: EpochOrder) -> dict[str, object]:
        """Return the settings that cannot change during an epoch."""
        settings = self._settings
        uses_windows = (settings.shuffle or self._batching) and any(order.is_windowed)
        return {
            "seed": settings.seed,
            "shuffle": settings.shuffle,
            "remainder": settings.remainder,
            "shuffle_bytes": settings.shuffle_bytes if uses_windows else None,
        }

    @cached_property
    def _digests(self) -> dict[str, str]:
        fingerprints = [dataset.fingerprint for dataset in self._datasets]
        return {
            aspect: _hash_text(repr([[part.text for part in parts if part.aspect == aspect] for parts in fingerprints]))
            for aspect in _DATA_DIFFERENCES
        }

    def _load_order(self, state: Mapping[str, object]) -> EpochOrder:
        digests, flags = state.get("data"), state.get("windowed")
        if not isinstance(digests, Mapping):
            raise _create_invalid_error("data", digests, "a dict of digests")
        if not isinstance(flags, str) or set(flags) - {"0", "1"}:
            raise _create_invalid_error("windowed", flags, "a string of 0 and 1")
        if len(flags) != len(self._datasets):
            raise _create_mismatch_error(
                f"{len(flags)} datasets, and this loader has {len(self._datasets)} with a weight above 0; "
                "use the same files and weights"
            )
        for aspect, difference in _DATA_DIFFERENCES.items():
            if digests.get(aspect) != self._digests[aspect]:
                raise _create_mismatch_error(difference)
        if (saved_counts := state.get("mix_counts")) != (counts := self._source.get_row_counts()):
            raise _create_mismatch_error(
                f"other weights or another length of the mix: its datasets supplied {saved_counts} rows to an epoch, "
                f"and these supply {counts}; use the same weights= and length="
            )
        version = _validate_integer("order_version", state.get("order_version"), 1, _ORDER_VERSION)
        return EpochOrder(version, tuple(flag == "1" for flag in flags))

    def _load_version_1_order(self, state: Mapping[str, object]) -> EpochOrder:
        """Version 1 hashed the kind of shuffle with the data. It differs if plain files moved to or from a store."""
        dataset_count = len(self._datasets)
        default = tuple(dataset.needs_windows or dataset.has_steps for dataset in self._datasets)
        for is_windowed in (default, (True,) * dataset_count, (False,) * dataset_count):
            if state.get("data") == _hash_text(self._source.format_version_1_fingerprint(iter(is_windowed))):
                return EpochOrder(1, is_windowed)
        raise _create_mismatch_error(
            "other files, rows, mix weights or columns of steps (a version-1 state does not record which); match them"
        )

    def _load_phases(self, state: Mapping[str, object], saved_phases: object) -> list[Phase]:
        """Return the earlier phases and then the current one, validated against the length of the data."""
        if not isinstance(saved_phases, list | tuple) or not all(
            isinstance(phase, list | tuple) and len(phase) == 3 for phase in saved_phases
        ):
            raise _create_invalid_error("phases", saved_phases, "a list of [world_size, batch_size, batch]")
        phases, row_count, remainder = [], len(self._source), self._settings.remainder
        current_phase = [state.get(name) for name in ("world_size", "batch_size", "batch")]
        for saved_world_size, saved_batch_size, batch in [*saved_phases, current_phase]:
            world_size = _validate_integer("world_size", saved_world_size, 1, _MAX_WORLD_SIZE)
            batch_size = _validate_integer("batch_size", saved_batch_size, 1)
            if self._batching:
                phases.append(Phase(world_size, batch_size, _validate_integer("batch", batch, 0)))
                continue
            schedule = Schedule.create(row_count, batch_size, Shard(0, world_size), remainder)
            phases.append(Phase(world_size, batch_size, _validate_integer("batch", batch, 0, schedule.batch_count)))
            row_count = len(find_undelivered(row_count, (phases[-1],), remainder))
        return phases


def save_stream_state(position: Position, settings: Mapping[str, object]) -> dict[str, object]:
    """Return the state of a Loader with `num_batches`, none of whose `settings` can change."""
    return {"version": _STATE_VERSION, "epoch": position.epoch, "batch": position.batch, **settings}


def load_stream_state(state: Mapping[str, object], settings: Mapping[str, object], batch_count: int) -> Position:
    if not isinstance(state, Mapping):
        raise _create_invalid_error("state", type(state).__name__, "a dict from Loader.state_dict")
    for name, expected in {**settings, "version": _STATE_VERSION}.items():
        if state.get(name) != expected:
            difference = f"{name}={state.get(name)!r}, and this loader has {expected!r}"
            raise _create_mismatch_error(f"{'other episodes or weights' if name == 'data' else difference}; match it")
    epoch = _validate_integer("epoch", state.get("epoch"), 0)
    return Position(epoch, _validate_integer("batch", state.get("batch"), 0, batch_count))


def save_replaced_count(count: int, rank: int) -> dict[str, object]:
    """Return the entry for a state. There is none for a count of 0, so that the ranks' states are equal."""
    return {"replaced_rows": {"rank": rank, "count": count}} if count else {}


def load_replaced_count(state: Mapping[str, object], rank: int) -> int:
    """Only the rank that saved a count restores it, so that a sum over the ranks counts no row twice."""
    entry = state.get("replaced_rows", {"count": 0})
    if not isinstance(entry, Mapping):
        raise _create_invalid_error("replaced_rows", entry, "a dict with a rank and a count")
    return _validate_integer("replaced_rows.count", entry.get("count"), 0) if entry.get("rank") == rank else 0


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _validate_integer(name: str, value: object, minimum: int, maximum: int = (1 << 63) - 1) -> int:
    if not isinstance(value, int) or not minimum <= value <= maximum:
        raise _create_invalid_error(name, value, f"an integer from {minimum} to {maximum}")
    return value


def _create_invalid_error(name: str, value: object, expected: str) -> LoaderStateError:
    return LoaderStateError(f"the state is invalid: found {name}={value!r}, expected {expected}")


def _create_mismatch_error(difference: str) -> LoaderStateError:
    return LoaderStateError(f"the state was saved with {difference}, or start over with set_epoch")
