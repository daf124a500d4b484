"""Tracks the kind of each feature of an output, and converts user values to stored lists."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from tfrex.codec.batch_builder import describe_expected_count
from tfrex.columns.coercion import (
    DEFAULT_ROUNDING_TOLERANCE,
    MAX_ROUNDING_TOLERANCE,
    UnsupportedTypeError,
    ValueConversionError,
    is_null,
    raise_if_invalid,
    round_to_float32,
    to_floats,
    to_integers,
    to_typed_array,
)
from tfrex.columns.types import FEATURE_LIST_PREFIX, Array, EmptyBytesList, Steps
from tfrex.errors import Hint, Option, RowError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.row_encoder import FeatureEncoderBase
from tfrex.schema.field import KIND_NAMES, Field, InferredField, get_fixed_size
from tfrex.schema.schema import Schema, SchemaLike, suggest_name

MISSING_VALUE_MESSAGE = "the value is missing; if that is expected, give the field a default or optional=True"
_UNTYPED_LIST_MESSAGE = "cannot infer the dtype of an empty list; " + Hint(
    "declare it, as in ", Option("overrides"), '{name: Field("int64", (None,))}', cli="declare it with --schema"
)


class EncodedValue:
    """A row's value, which another thread has already passed through `FeatureEncoder.coerce`."""

    __slots__ = ("stored",)

    def __init__(self, stored: Array | Spans | None):
        self.stored = stored


class FeatureEncoder(FeatureEncoderBase):
    """Converts the values of one key. Without a declared `field`, the first value determines the kind."""

    def __init__(self, name: str, key: str, is_list: bool, field: Field | None, allow_rounding: bool):
        try:
            super().__init__(key.encode(), is_list)
        except UnicodeEncodeError:
            raise RowError(0, "a feature's name must be valid Unicode", name) from None
        self.name, self.field = name, field
        tolerance = DEFAULT_ROUNDING_TOLERANCE if field is None else field.rounding_tolerance
        self.rounding_tolerance = MAX_ROUNDING_TOLERANCE if allow_rounding else tolerance
        self.kind = Kind.ABSENT if field is None else field.kind
        self.is_required = field is not None and not field.optional and field.default is None and field.dtype != "null"
        self.cell_is_required = self.is_required
        if field is not None and is_list:
            self.cell_is_required = not field.optional_steps and field.default is None and field.dtype != "null"
        if field is not None and field.encoding is None:
            self._allow_plain_values(field)

    def _allow_plain_values(self, field: Field) -> None:
        """Tell the encoder which values need no call to `coerce`, which takes 20 times as long."""
        if self.kind == Kind.INT64 and field.dtype != "int64":
            limits = None if field.dtype == "bool" else np.iinfo(field.dtype)
            self.lowest, self.highest = (0, 1) if limits is None else (limits.min, min(limits.max, 2**63 - 1))
            self.is_narrow = True
        elif field.dtype == "string":
            self.is_narrow = True
        elif field.dtype not in ("int64", "float32", "float64", "bytes"):
            return
        if None not in field.shape:
            self.plain_kind, self.plain_count = self.kind, get_fixed_size(field.shape)
        elif get_fixed_size(field.shape) == 1:
            self.plain_kind = self.kind

    def coerce(self, value: Any) -> Array | Spans | None:
        if type(value) is EncodedValue:
            return value.stored
        try:
            if is_null(value):
                if self.cell_is_required:
                    raise ValueConversionError(MISSING_VALUE_MESSAGE)
                return None
            if self.field is not None and self.field.encoding is not None:
                stored: Array | Spans = self.encode_values(list(value) if self.field.outer else [value])
            else:
                array = np.empty(0, object) if type(value) is EmptyBytesList else to_typed_array(value)
                self.check_dimensions(array.shape)
                stored = self.to_stored_values(array.ravel(), is_typed=hasattr(value, "dtype"))
            self.check_counts(len(stored))
        except ValueConversionError as error:
            raise RowError(0, str(error), self.name) from None
        return stored

    def split_steps(self, value: object) -> list[Any] | None:
        if is_null(value):
            if self.is_required:
                raise RowError(0, MISSING_VALUE_MESSAGE, self.name)
            return None
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
            raise RowError(0, f"expected a list of steps, found {type(value).__name__}", self.name)
        steps = list(value)
        for step in steps if self.kind == Kind.ABSENT else ():  # An empty step takes the kind of a later one.
            if not (type(step) in (list, tuple) and not step) and self.coerce(step) is not None:
                break
        return steps

    def encode_values(self, items: Any) -> Spans:
        from tfrex.codec.encodings import encode_values

        assert self.field is not None
        return encode_values(self.field, items)

    def to_stored_values(self, values: Array | Spans, is_typed: bool = True) -> Array | Spans:
        """Convert flat values to int64, float32 or Spans. Integers may be stored as floats unless `is_typed`."""
        field = self.field
        if isinstance(values, Spans) or (values.dtype == object and self.kind in (Kind.ABSENT, Kind.BYTES)):
            self.set_kind(Kind.BYTES)
            spans = values if isinstance(values, Spans) else to_spans(values)
            if field is not None and field.dtype == "string" and (position := spans.find_non_text()) >= 0:
                raise ValueConversionError('a value is not UTF-8; declare the field as "bytes"', position)
            return spans
        if values.dtype == np.void:
            if self.kind == Kind.ABSENT:
                raise ValueConversionError(_UNTYPED_LIST_MESSAGE)
        elif field is not None and self.kind == Kind.FLOAT:
            values = to_floats(values, np.float16) if field.dtype == "float16" else values
        elif field is not None:
            values = field.cast(values)
            values = values.view(np.int64) if field.dtype == "uint64" else values
        elif values.dtype.kind == "c":
            raise UnsupportedTypeError(f'{values.dtype} values need a Field with encoding="raw" or encoding="tensor"')
        elif is_typed or values.dtype.kind not in "iu" or self.kind != Kind.FLOAT:
            self.set_kind({"f": Kind.FLOAT, "O": Kind.BYTES}.get(values.dtype.kind, Kind.INT64))
        if self.kind == Kind.BYTES:
            return to_spans(values)
        stored = round_to_float32(values, self.rounding_tolerance) if self.kind == Kind.FLOAT else to_integers(values)
        return np.require(stored, requirements=["C", "A"])

    def set_kind(self, kind: Kind) -> None:
        if self.kind == Kind.ABSENT:
            self.kind = self.plain_kind = kind
        elif kind != self.kind:
            expected = KIND_NAMES.get(self.kind, "no")
            if self.field is not None:
                raise UnsupportedTypeError(f"expected {expected} values, found {KIND_NAMES[kind]}")
            raise UnsupportedTypeError(
                f"found {KIND_NAMES[kind]} values after {expected} ones, and a name keeps one kind; "
                "convert the values, or declare the feature with " + Option("overrides")
            )

    def check_dimensions(self, actual_shape: tuple[int, ...]) -> None:
        """Reject a transposed array, which has the correct count but would be read back scrambled."""
        shape = () if self.field is None else self.field.stored_shape
        pairs = zip(shape, actual_shape, strict=False)
        if len(actual_shape) == len(shape) > 1 and any(size not in (None, actual) for size, actual in pairs):
            raise ValueConversionError(f"expected shape {shape}, found {actual_shape}")

    def check_counts(self, counts: Any, missing: Array | None = None) -> None:
        """Check the value count of one cell, or of each. An error's position is the cell's index."""
        if self.field is None:
            return
        shape = self.field.stored_shape
        is_invalid = counts % get_fixed_size(shape) != 0 if None in shape else counts != get_fixed_size(shape)
        if is_invalid is not False:
            is_invalid = np.asarray(is_invalid) if missing is None else is_invalid & ~missing
            reason = f"{describe_expected_count(shape)}, found {{}}"
            raise_if_invalid(np.broadcast_to(counts, is_invalid.shape), is_invalid, reason)


def to_spans(values: Array) -> Spans:
    try:
        return Spans.of(values)
    except UnicodeEncodeError as error:
        position = next(i for i, value in enumerate(values) if value is error.object or value == error.object)
        raise ValueConversionError(
            "text has a lone surrogate, which UTF-8 cannot store; pass bytes", position
        ) from None


class FeatureEncoders:
    """The encoders of an output. `schema` declares every feature, and `overrides` only some.

    `allow_rounding` lets float32 round any number, for a caller that reports the rounding itself.
    """

    def __init__(
        self, schema: SchemaLike | None = None, overrides: SchemaLike | None = None, allow_rounding: bool = False
    ):
        self._allow_rounding = allow_rounding
        self.declared_fields: dict[str, Field] = {}
        self.rejects_unknown_features = schema is not None
        self.by_name: dict[str, FeatureEncoder] = {}
        self._by_key: dict[tuple[bytes, bool], FeatureEncoder] = {}
        self._required: list[FeatureEncoder] = []
        self.compound: dict[str, Field] = {}  # Only their parts have encoders.
        for name, field in Schema(schema).override(overrides or {}).leaves().items():
            self.declare_field(name, field)

    def declare_field(self, name: str, field: Field) -> None:
        self.declared_fields[name] = field
        self._add_encoders(name, field)

    def _add_encoders(self, name: str, field: Field) -> None:
        if field.is_compound:
            self.compound[name] = field
            for part_name, part in field.get_parts().items():
                part = InferredField.from_field(part) if isinstance(field, InferredField) else part
                self._add_encoders(f"{name}/{part_name}", part)
            return
        encoder = FeatureEncoder(name, field.get_key(name), field.sequence, field, self._allow_rounding)
        self.by_name[name] = self._by_key[encoder.key, encoder.is_list] = encoder
        if encoder.is_required:
            self._required.append(encoder)

    def suggest_field(self, name: str, field: Field) -> None:
        """Declare a feature as its source describes it, unless the user or earlier data has determined it."""
        if name not in self.by_name and name not in self.compound and not self.rejects_unknown_features:
            self.declare_field(name, field)

    def find_encoder(self, name: str, value: object, siblings: Container[str]) -> FeatureEncoder:
        is_list = isinstance(value, Steps)
        encoder = self.by_name.get(name)
        if encoder is not None and encoder.field is not None:
            if is_list and not encoder.is_list:
                raise RowError(0, "found Steps, but the field lacks sequence=True", name)
            return encoder
        if self.rejects_unknown_features:
            raise RowError(0, f"the schema has no such feature{suggest_name(name, self.by_name)}", name)
        key = name.removeprefix(FEATURE_LIST_PREFIX)
        encoder = self.get_for_key(key if is_list and key in siblings else name, is_list)
        if not is_list:
            self.by_name[name] = encoder
        return encoder

    def get_for_key(self, key: str, is_list: bool) -> FeatureEncoder:
        encoder = self._by_key.get((key.encode(errors="surrogatepass"), is_list))
        if encoder is None:
            encoder = FeatureEncoder(key, key, is_list, None, self._allow_rounding)
            self._by_key[encoder.key, is_list] = encoder
        return encoder

    def get_kinds(self) -> dict[tuple[str, bool], str]:
        """Return the name of each known kind, by key and by whether that key is a feature list."""
        return {
            (key.decode(), is_list): KIND_NAMES[encoder.kind]
            for (key, is_list), encoder in self._by_key.items()
            if encoder.kind in KIND_NAMES
        }

    def reset_kinds(self, kept: Container[tuple[str, bool]]) -> None:
        """Forget the kinds that values have determined, except for those in `kept`, a result of `get_kinds`."""
        for (key, is_list), encoder in self._by_key.items():
            if encoder.field is None and (key.decode(), is_list) not in kept:
                encoder.kind = encoder.plain_kind = Kind.ABSENT

    def check_record(self, encoders: list[FeatureEncoder]) -> None:
        """Check that the features of one record are distinct and include the required ones."""
        orders = {encoder.order for encoder in encoders}
        if len(orders) < len(encoders):
            duplicate = next(
                encoder for encoder in encoders if sum(other.order == encoder.order for other in encoders) > 1
            )
            raise RowError(0, "two values have this name; rename one", duplicate.name)
        for encoder in self._required:
            if encoder.order not in orders:
                raise RowError(0, MISSING_VALUE_MESSAGE, encoder.name)
