"""The result types of `tfrex.tools.stats`."""

from dataclasses import dataclass

Number = int | float


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` values lie from `edges[i]` up to, and not including, `edges[i + 1]`."""

    edges: list[Number]
    counts: list[int]


@dataclass(frozen=True, slots=True)
class NumericSummary:
    """A summary of `count` finite numbers, with no range or mean if there are none. `std` is the population value."""

    count: int
    min: Number | None
    max: Number | None
    mean: float | None
    std: float | None
    zeros: int
    nan: int
    infinite: int
    histogram: Histogram


@dataclass(frozen=True, slots=True)
class TopValue:
    """Unless `exact`, the count is a lower bound."""

    value: Number | str | bytes
    count: int
    exact: bool


@dataclass(frozen=True, slots=True)
class ValueStats:
    """The `count` values of one kind in a feature, from `lists` records or steps.

    Numbers have `numbers`. Text and bytes have `sizes`, and `content`, which is the detected content type of a sample.
    `distinct` is None if there were too many to count.
    """

    dtype: str
    lists: int
    count: int
    numbers: NumericSummary | None
    sizes: NumericSummary | None
    content: list[str]
    distinct: int | None
    top: list[TopValue]


@dataclass(frozen=True, slots=True)
class FeatureStats:
    """One key. It is `missing` from a record that lacks it or gives it no kind.

    `nbytes` is the stored size of its values. `lengths` counts the values in each record, or in each step of a
    feature list, which alone has `steps`. `values` is of the most frequent kind, and None if it never has one.
    """

    present: int
    missing: int
    nbytes: int
    lengths: NumericSummary
    steps: NumericSummary | None
    values: ValueStats | None
    other_kinds: list[ValueStats]

    @property
    def kinds(self) -> list[ValueStats]:
        return [] if self.values is None else [self.values, *self.other_kinds]


@dataclass(frozen=True, slots=True)
class WireField:
    """A protobuf field that is `present` in some of the first `sampled` records that are not Examples."""

    number: int
    type: str
    present: int
    sampled: int


@dataclass(frozen=True, slots=True)
class Stats:
    """`nbytes` and `record_sizes` are of uncompressed payloads.

    `other_payloads` and `wire_fields` describe the records that are not Examples, and `features` the rest.
    `more_features` says that there were too many keys to keep them all.
    """

    records: int
    nbytes: int
    record_sizes: NumericSummary
    features: dict[str, FeatureStats]
    more_features: bool
    other_payloads: ValueStats | None
    wire_fields: list[WireField]
