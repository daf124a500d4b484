"""Compiles feature specs to a schema and outputs, and caches the result."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tfrex.codec.batch_builder import BatchBuilder
from tfrex.io.outputs import OUTPUTS, SpecOutput
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema
from tfrex.schema.tensorflow_specs import check_spec_usage, get_spec_kind, locate_spec_errors

Specs: TypeAlias = Mapping[Any, object]  # The keys are str or bytes.
Value = TypeVar("Value")

_MAX_CACHE_ENTRIES = 128


class Parser:
    """`build_columns` decodes payloads into the columns that the outputs in `context` and `lists` convert."""

    def __init__(self, context: Specs, lists: Specs | None):
        self._fields: dict[str, Field] = {}
        self._families: dict[str, str] = {}
        self.context = self._build_outputs(context, False)
        self.lists = self._build_outputs(lists or {}, True)
        for name, spec in context.items() if lists is not None else ():
            if (kind := get_spec_kind(spec)) in ("FixedLenSequenceFeature", "SparseFeature"):
                raise ValueError(
                    f"feature {name!r}: a context takes FixedLenFeature, VarLenFeature or RaggedFeature, not {kind}"
                )
        self.build_columns = BatchBuilder(Schema(self._fields)).build_columns

    def _build_outputs(self, specs: Specs, sequence: bool) -> list[tuple[str | bytes, SpecOutput]]:
        outputs = []
        for name, spec in specs.items():
            with locate_spec_errors(name):
                if not isinstance(key := name.decode() if isinstance(name, bytes) else name, str):
                    raise TypeError("a feature's name must be str")
                check_spec_usage(spec, sequence)
                output = OUTPUTS[get_spec_kind(spec)]
                outputs.append((name, output(key, spec, sequence, partial(self._add_field, output.family))))
        return outputs

    def _add_field(self, family: str, field: Field) -> str:
        column = f"{'list' if field.sequence else 'feature'} {field.key}"
        if (other := self._families.setdefault(column, family)) != family:
            raise ValueError(f"{field.key!r} cannot be read by both a {other} spec and a {family} one")
        if self._fields.setdefault(column, field) != field:
            raise ValueError(f"{field.key!r} cannot be read as both {self._fields[column].dtype} and {field.dtype}")
        return column


class _Snapshot:
    """Detects an in-place change to the lists and arrays of some specs, such as a shape or a default."""

    def __init__(self, specs: list[Any]):
        self._specs = specs  # The references prevent reuse of their ids.
        self._flat_lists: list[list[object]] = []  # These are the usual case, and compare in one operation.
        self._others: list[object] = []
        for part in chain.from_iterable(specs):
            if isinstance(part, list) and set(map(type, part)) <= {int, float, bytes, str}:
                self._flat_lists.append(part)
            elif isinstance(part, list | np.ndarray):
                self._others.append(part)
        self._copies, self._others_key = list(map(list, self._flat_lists)), _to_cache_key(self._others)

    def is_current(self) -> bool:
        return self._flat_lists == self._copies and (
            not self._others or _to_cache_key(self._others) == self._others_key
        )


_identity_cache: dict[object, tuple[Parser, _Snapshot]] = {}
_value_cache: dict[object, Parser] = {}


def get_parser(context: Specs, lists: Specs | None = None) -> Parser:
    """`lists` is None for Examples. Callers either keep their specs, or build equal ones for each call."""
    identity = (*context, *map(id, context.values()), lists is None or (*lists, *map(id, lists.values())))
    if (cached := _identity_cache.get(identity)) is not None and cached[1].is_current():
        return cached[0]
    items = list(context.items()), None if lists is None else list(lists.items())
    if (parser := _value_cache.get(value := _to_cache_key(items))) is None:
        _add_to_cache(_value_cache, value, parser := Parser(context, lists))
    _add_to_cache(_identity_cache, identity, (parser, _Snapshot([*context.values(), *(lists or {}).values()])))
    return parser


def _add_to_cache(cache: dict[object, Value], key: object, value: Value) -> None:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value


def _to_cache_key(value: object) -> object:
    """Return a hashable key that, unlike `==`, separates RowStarts from RowLimits, 1 from 1.0 and 0.0 from -0.0."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, list | tuple):
        return kind, *map(_to_cache_key, value)
    if hasattr(kind, "__array__"):
        array = np.asarray(value)
        return (
            kind,
            array.dtype,
            array.shape,
            _to_cache_key(array.tolist()) if array.dtype.hasobject else array.tobytes(),
        )
    return kind, repr(value)
