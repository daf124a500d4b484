"""Reject a user's field that contradicts features.json.

Records store flat lists, so a wrong shape often fits the value count, and would regroup the values without an error.
"""

from tfrex.errors import SchemaError
from tfrex.rlds.step_schema import STEPS
from tfrex.schema.field import Field, Shape, get_fixed_size

_ARRAY_ENCODINGS = ("raw", "zlib")


def check_field(name: str, field: Field, declared: Field, location: str) -> None:
    """Raise SchemaError unless `field` reads the values of `declared` with the same boundaries."""
    if field.sequence or field.is_compound != declared.is_compound:
        return  # It reads other keys than `declared` does.
    has_steps = (field.key or name).startswith(f"{STEPS}/")
    is_valid = _are_compatible(field.stored_shape, declared.stored_shape, has_steps and not field.is_compound)
    if field.encoding in _ARRAY_ENCODINGS and declared.encoding in _ARRAY_ENCODINGS:
        is_valid &= (field.dtype, field.encoding) == (declared.dtype, declared.encoding)
        is_valid &= _are_compatible(field.shape, declared.shape, False)
    if not is_valid:
        reason = f"expected a field that matches {declared!r}, found {field!r}; correct it in schema= or overrides="
        raise SchemaError(reason, location, feature=name)


def _are_compatible(shape: Shape, declared: Shape, keep_first_dimension: bool) -> bool:
    """Dimensions of size 1 may be added or removed, and the last dimensions may be flattened or split."""
    if _have_matching_sizes(shape, declared):
        return True
    shape, declared = (tuple(size for size in sizes if size != 1) for sizes in (shape, declared))
    if not shape or not declared or _have_matching_sizes(shape, declared):
        return True  # For a single value, the decoder's check of the value count is sufficient.
    flat, nested = sorted((shape, declared), key=len)
    index = len(flat) - 1
    if not _have_matching_sizes(flat[:index], nested[:index]) or (keep_first_dimension and index == 0):
        return False
    if flat[index] is None or None in nested[index:]:
        return len(shape) < len(declared)
    return flat[index] == get_fixed_size(nested[index:])


def _have_matching_sizes(shape: Shape, other: Shape) -> bool:
    """Return whether one shape is the other with some of its free dimensions fixed."""
    return len(shape) == len(other) and any(
        all(size in (None, fixed) for size, fixed in zip(general, specific, strict=True))
        for general, specific in ((shape, other), (other, shape))
    )
