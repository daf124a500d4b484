"""The four parse functions. `name` is TensorFlow's name for the operation, and is ignored."""

from typing import Any, TypeAlias

from tfrex.errors import Hint, RowError, SchemaError, map_message
from tfrex.io.inputs import to_byte_strings
from tfrex.io.outputs import PaddedOutput
from tfrex.io.parser import Specs, get_parser
from tfrex.kernels.common.spans import Spans

Results: TypeAlias = dict[Any, Any]


def parse_example(
    serialized: object, features: Specs, example_names: object = None, name: str | None = None
) -> Results:
    """Parse a list of serialized Examples, or one. `example_names` go into error messages."""
    return _parse_examples(serialized, features, example_names, 1)


def parse_single_example(
    serialized: object, features: Specs, example_names: object = None, name: str | None = None
) -> Results:
    """Parse one serialized Example. The results have no batch dimension."""
    return _parse_examples(serialized, features, example_names, 0)


def parse_sequence_example(
    serialized: object,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
    example_names: object = None,
    name: str | None = None,
) -> tuple[Results, Results, Results]:
    """Parse a list of SequenceExamples, or one: the context, the feature lists, and the lengths of the dense lists."""
    return _parse_sequences(serialized, context_features, sequence_features, example_names, 1)


def parse_single_sequence_example(
    serialized: object,
    context_features: Specs | None = None,
    sequence_features: Specs | None = None,
    example_name: object = None,
    name: str | None = None,
) -> tuple[Results, Results]:
    """Parse one serialized SequenceExample: its context and its feature lists."""
    return _parse_sequences(serialized, context_features, sequence_features, example_name, 0)[:2]


def _parse_examples(serialized: object, features: Specs, names: object, max_rank: int) -> Results:
    if not features:
        raise ValueError("features is empty; name at least one feature")
    parser = get_parser(features)
    payloads, shape = _to_payloads(serialized, max_rank)
    try:
        columns = parser.build_columns(payloads)
        if shape:
            return {name: output.build_batch(columns) for name, output in parser.context}
        return {name: output.build_single(columns) for name, output in parser.context}
    except RowError as error:
        raise _build_schema_error(error, shape, names) from None


def _parse_sequences(
    serialized: object, context: Specs | None, lists: Specs | None, names: object, max_rank: int
) -> tuple[Results, Results, Results]:
    if not context and not lists:
        raise ValueError("context_features and sequence_features are both empty; name at least one feature")
    parser = get_parser(context or {}, lists or {})
    payloads, shape = _to_payloads(serialized, max_rank)
    try:
        columns = parser.build_columns(payloads)
        features, steps = (
            {name: output.build_batch(columns) if shape else output.build_single(columns) for name, output in outputs}
            for outputs in (parser.context, parser.lists)
        )
    except RowError as error:
        raise _build_schema_error(error, shape, names) from None
    padded = [(name, output) for name, output in parser.lists if max_rank and isinstance(output, PaddedOutput)]
    return features, steps, {name: output.get_lengths(columns).reshape(shape) for name, output in padded}


def _to_payloads(serialized: object, max_rank: int) -> tuple[Spans, tuple[int, ...]]:
    payloads, shape = to_byte_strings(serialized)
    if len(shape) > max_rank:
        expected = "one record or a flat list of them" if max_rank else "one record, as this function takes no list"
        raise ValueError(f"serialized must be {expected}; found shape {shape}")
    return payloads, shape


def _build_schema_error(error: RowError, shape: tuple[int, ...], names: object) -> SchemaError:
    reason = map_message(lambda part: part.io or part if isinstance(part, Hint) else part, error.reason)
    decoded_names = to_byte_strings(() if names is None else names)[0]
    name = decoded_names[error.row].decode(errors="replace") if error.row < len(decoded_names) else None
    return SchemaError(reason, name, error.row if shape else None, error.feature)
