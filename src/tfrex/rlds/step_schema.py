"""The schema of one step, and the schema with which its fields are stored until they are decoded."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tfrex.columns.types import Array
from tfrex.errors import SchemaError
from tfrex.records.block import RecordLocation
from tfrex.schema.compound import get_part_schema
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name

STEPS, EPISODE, IN_EPISODE, PRESENT, INDEX = "steps", "_episode", "_in_episode", "_present", "_index"
GENERATED_NAMES = (EPISODE, IN_EPISODE, PRESENT, INDEX)

Offsets: TypeAlias = Mapping[str, Iterable[int] | Iterable[Iterable[int]]]

_MAX_OFFSET = 1 << 40


class EpisodeColumns(NamedTuple):
    """Some episodes, still encoded. `steps` has a row for each step, and the others one for each episode."""

    steps: dict[str, Any]
    episode_columns: dict[str, Any]
    step_counts: Array


class EpisodeFields:
    """An episode's fields, by the names of their columns in EpisodeColumns.

    `sources` has the fields named by `step_names`, and the others below `_episode`. An optional step field also has a
    column below `_present`.
    """

    def __init__(self, episode: Schema):
        self.schema, self.steps = episode, _get_steps_schema(episode)
        self.others = episode.map(lambda name, field: None if name.startswith(f"{STEPS}/") else field)
        self.step_names, self.leaf_names = list(self.steps.leaves()), set(episode.leaves())
        self.sources = {name: _set_key(f"{STEPS}/{name}", field) for name, field in self.steps.leaves().items()}
        self.sources |= {f"{EPISODE}/{name}": _set_key(name, field) for name, field in self.others.leaves().items()}


class ColumnTransform(Protocol):
    output_fields: EpisodeFields

    def transform_columns(self, columns: EpisodeColumns, locate: Callable[[int], RecordLocation]) -> EpisodeColumns: ...


class StepOutput(NamedTuple):
    """A field of a row: the column `source`, read at this step, at `offsets` from it, or at the goal step."""

    source: str
    field: Field
    offsets: Array | None = None
    is_goal: bool = False


class StepSchema:
    """`step_names`, `sources` and `stored_schema` describe the episodes before the transform.

    `stored_schema` is flat, has the names of `sources`, and decodes no value. `schema` describes a row, and `outputs`
    has its fields by full name, except those below `_in_episode` and `_index`.
    """

    def __init__(
        self,
        fields: EpisodeFields,
        offsets: Offsets,
        goals: Mapping[str, str] | None = None,
        with_index: bool = False,
        transform: ColumnTransform | None = None,
        first_episode_index: int = 0,
    ):
        self.first_episode_index = first_episode_index  # Not 0 for a later part of a concatenation.
        self.step_names, self.sources, self.transform = fields.step_names, fields.sources, transform
        self.stored_schema = Schema(
            {name: _get_stored_entry(field, name in self.step_names) for name, field in self.sources.items()}
        )
        fields = fields if transform is None else transform.output_fields
        for name in fields.steps.keys() & GENERATED_NAMES:
            raise SchemaError("steps() reserves this name; exclude it with columns=, or rename it", feature=name)
        self.offsets = {name: _validate_offsets(name, values) for name, values in offsets.items()}
        self.outputs = {name: StepOutput(name, field) for name, field in fields.sources.items()}
        for name, values in self.offsets.items():
            for leaf in _select_leaves("offsets", fields.steps, name):
                if self.outputs[leaf].offsets is not None:
                    raise ValueError(f"offsets selects {leaf!r} twice; name either it or a dict that contains it")
                self.outputs[leaf] = self.outputs[leaf]._replace(offsets=values)
        entries = {**fields.steps.map(lambda name, _: _get_row_field(self.outputs[name]))}
        entries |= {name: self._add_goal(name, source, fields) for name, source in (goals or {}).items()}
        entries[EPISODE] = fields.others.map(lambda _, field: replace(field, key=None, metadata=None))
        if self.offsets:
            entries[IN_EPISODE] = {name: Field("bool", values.shape) for name, values in self.offsets.items()}
        masks = {
            name: output._replace(source=f"{PRESENT}/{output.source}", field=Field("bool", (None,)))
            for name, output in self.outputs.items()
            if output.field.optional and output.source in fields.step_names
        }
        if masks:
            entries[PRESENT] = {name: _get_row_field(output) for name, output in masks.items()}
            self.outputs |= {f"{PRESENT}/{name}": output for name, output in masks.items()}
        if with_index:
            entries[INDEX] = dict.fromkeys(("episode", "step", "length"), "int64")
        self.schema = Schema(entries)
        # How many steps before and after its own a row can reference.
        self.max_offsets = (
            max([0, *(-int(values.min()) for values in self.offsets.values())]),
            max([_MAX_OFFSET if goals else 0, *(int(values.max()) for values in self.offsets.values())]),
        )

    def _add_goal(self, name: str, source: str, fields: EpisodeFields) -> Field | Schema:
        """Add the outputs of one entry of `goals`, and return its entry in the schema of a row."""
        if not isinstance(name, str) or not isinstance(source, str):
            raise TypeError(f"goals maps new names to the names of step fields, found {name!r}: {source!r}")
        if name.partition("/")[0] in GENERATED_NAMES or any(f"{used}/".startswith(f"{name}/") for used in self.outputs):
            raise ValueError(f"goals needs new names, found {name!r}, which a step already has or reserves")
        entries: dict[str, Any] = {}
        for leaf in _select_leaves("goals", fields.steps, source):
            suffix = leaf.removeprefix(source.rstrip("/"))
            self.outputs[name + suffix] = output = StepOutput(leaf, fields.sources[leaf], is_goal=True)
            parent, (*path, last) = entries, f"goal{suffix}".split("/")
            for component in path:
                parent = parent.setdefault(component, {})
            parent[last] = _get_row_field(output)
        return Schema(entries)["goal"]


def may_be_missing(field: Field) -> bool:
    return field.optional or field.default is not None


def get_fill_value(field: Field) -> Array:
    """Return the value of one step where the step field is missing: its default, or zeros."""
    if (default := field.default_array) is not None and len(default):
        return default[0, ...]
    shape = [1 if size is None else size for size in (field.value_shape if field.encoding else field.shape[1:])]
    return np.full(shape, {"bytes": b"", "string": ""}.get(field.dtype, 0), field.numpy_dtype)


def _get_row_field(output: StepOutput) -> Field:
    field, window = output.field, () if output.offsets is None else output.offsets.shape
    step = replace(field, default=None, key=None).get_item_field()
    if window and not field.outer:
        step = replace(step, shape=(*window, *step.shape))
    elif window and field.encoding is None and None not in field.outer[1:]:
        step = replace(step, shape=(*window, *field.outer[1:], *field.shape), outer=())
    elif window:
        step = replace(step, shape=field.shape, outer=(*window, *field.outer[1:]))
    return step


def _get_steps_schema(episode: Schema) -> Schema:
    nested = episode.get(STEPS)
    flat = {name.removeprefix(f"{STEPS}/"): entry for name, entry in episode.items() if name.startswith(f"{STEPS}/")}
    steps = Schema({**(nested if isinstance(nested, Schema) else {}), **flat})
    if not steps.leaves():
        raise SchemaError(
            f"steps() needs RLDS episodes, with fields below {STEPS!r}{suggest_name(STEPS, episode.leaves())}"
        )
    for name, field in steps.leaves().items():
        is_list = field.outer if field.encoding else field.outer or (field.shape and None not in field.shape[1:])
        if not is_list or field.sequence:
            hint = "outer=(None,)" if field.encoding else "a shape that starts with None"
            raise SchemaError(f"{field} is not a list of steps; give it {hint}", feature=f"{STEPS}/{name}")
    return steps


def _validate_offsets(name: str, values: Any) -> Array:
    def convert(offset: Any) -> int:
        return max(-_MAX_OFFSET, min(operator.index(offset), _MAX_OFFSET))

    try:
        offsets = np.array([list(map(convert, item)) if np.iterable(item) else convert(item) for item in values])
    except (TypeError, ValueError):
        offsets = np.empty(0)
    if not offsets.size:
        expected = "a list of integers, such as [-1, 0], or a list of such lists of equal length"
        raise ValueError(f"offsets[{name!r}] must be {expected}; found {values!r}")
    return offsets


def _select_leaves(parameter: str, steps: Schema, name: str) -> list[str]:
    leaves = steps.leaves()
    if selected := [leaf for leaf in leaves if leaf == name or leaf.startswith(f"{name.rstrip('/')}/")]:
        return selected
    raise SchemaError(f"{parameter} names no field of a step{suggest_name(name, leaves)}", feature=name)


def _set_key(name: str, field: Field) -> Field:
    return replace(field, key=field.get_key(name), metadata=None)


def _get_stored_entry(field: Field, is_step_field: bool) -> Field | Schema:
    """A step field that may be missing is optional here, and `split_episodes` fills it."""
    if field.with_shape:
        return get_part_schema(field)
    if field.encoding is not None:
        if not is_step_field and (field.sequence or (field.outer and may_be_missing(field))):
            reason = "steps() does not support an optional list or a feature list of encoded values outside the steps"
            raise SchemaError(f"{reason}; exclude it with columns=", feature=field.key)
        return field.with_outer((None,) * len(field.outer)).as_stored()
    if not is_step_field:
        return field
    if field.outer:
        return field.with_outer((None, *field.outer[1:]))
    return replace(field, shape=(None, *field.shape[1:]), default=None, optional=may_be_missing(field))
