"""`tf.train`'s protobuf messages, in a separate descriptor pool so that TensorFlow can also be imported."""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import Message

from tfrex.columns.coercion import UnsupportedTypeError, describe_values, to_floats, to_integers, to_typed_array
from tfrex.errors import create_tensorflow_getattr

__all__ = [
    "BytesList",
    "Example",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FloatList",
    "Int64List",
    "SequenceExample",
]

_Field = descriptor_pb2.FieldDescriptorProto


def _build_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="tfrex/example.proto", package="tensorflow", syntax="proto3")

    def add_message(
        siblings: Any, name: str, repeated: bool = False, **fields: int | str
    ) -> descriptor_pb2.DescriptorProto:
        message = siblings.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), start=1):
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".tensorflow.{kind}"
            else:
                field.type = kind
        return message

    messages = file.message_type
    add_message(messages, "BytesList", repeated=True, value=_Field.TYPE_BYTES)
    add_message(messages, "FloatList", repeated=True, value=_Field.TYPE_FLOAT)
    add_message(messages, "Int64List", repeated=True, value=_Field.TYPE_INT64)
    feature = add_message(messages, "Feature", bytes_list="BytesList", float_list="FloatList", int64_list="Int64List")
    feature.oneof_decl.add(name="kind")
    for field in feature.field:
        field.oneof_index = 0
    add_message(messages, "FeatureList", repeated=True, feature="Feature")
    features = add_message(messages, "Features", repeated=True, feature="Features.FeatureEntry")
    lists = add_message(messages, "FeatureLists", repeated=True, feature_list="FeatureLists.FeatureListEntry")
    for parent, value in ((features, "Feature"), (lists, "FeatureList")):
        add_message(parent.nested_type, f"{value}Entry", key=_Field.TYPE_STRING, value=value).options.map_entry = True
    add_message(messages, "Example", features="Features")
    add_message(messages, "SequenceExample", context="Features", feature_lists="FeatureLists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _format_message(message: Message) -> str:
    return text_format.MessageToString(message, as_utf8=True)


def _build_message_class(name: str) -> Any:
    cls = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tensorflow.{name}"))
    cls.__module__ = __name__  # pickle finds the class by this module name.
    cls.__repr__ = cls.__str__ = _format_message
    return cls


def _build_list_class(name: str, plain_types: set[type], coerce: Callable[[object], Sequence[object]]) -> Any:
    cls = _build_message_class(name)
    construct = cls.__init__

    def __init__(self: Message, *, value: object = None, **unknown: object) -> None:
        if value is not None and not (type(value) is list and set(map(type, value)) <= plain_types):
            value = coerce(value)
        construct(self, value=value, **unknown)

    cls.__init__ = __init__
    return cls


def _to_integer_list(value: object) -> list[int]:
    return to_integers(to_typed_array(value)).ravel().tolist()


def _to_float_list(value: object) -> list[float]:
    return to_floats(to_typed_array(value), "float64", allow_overflow=True).ravel().tolist()


def _to_bytes_list(value: object) -> list[bytes]:
    array = to_typed_array(value)
    if array.size and array.dtype != object:
        raise UnsupportedTypeError(f"expected bytes or text, found {describe_values(array)}")
    return [item.encode() if isinstance(item, str) else bytes(item) for item in array.ravel().tolist()]


_POOL = _build_pool()

BytesList = _build_list_class("BytesList", {bytes}, _to_bytes_list)
FloatList = _build_list_class("FloatList", {float, int}, _to_float_list)
Int64List = _build_list_class("Int64List", {int}, _to_integer_list)
Feature = _build_message_class("Feature")
Features = _build_message_class("Features")
FeatureList = _build_message_class("FeatureList")
FeatureLists = _build_message_class("FeatureLists")
Example = _build_message_class("Example")
SequenceExample = _build_message_class("SequenceExample")

__getattr__ = create_tensorflow_getattr(__name__)
