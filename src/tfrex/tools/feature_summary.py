"""Per-feature summaries for `schema`, `verify` and `diff`, from a pass that tolerates payloads of any type."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from tfrex.codec.decoders import DecodeResult, decode_block
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import ErrorCode, SchemaError
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.records.block import Block


class FeatureSummary(NamedTuple):
    """One feature as stored. `dtypes` has several entries if its kind varies, and none if it never has a kind.

    It occurs in `present` records, with `shortest` to `longest` values per record (per step, if it is a `sequence`).
    """

    name: str
    dtypes: list[str]
    sequence: bool
    shortest: int
    longest: int
    present: int
    content: str = ""  # The detected content type of its bytes.
    declared: str = ""  # The Field that a TFDS directory declares for it.

    @property
    def type(self) -> str:
        return " or ".join(self.dtypes) or "no kind"

    @property
    def shape(self) -> str:
        """For example "scalar", "[3]", "[0..12]" or "[steps, 3]"."""
        lengths = f"{self.shortest}..{self.longest}" if self.shortest < self.longest else str(self.longest)
        sizes = ["steps"] * self.sequence + [lengths] * (lengths != "1" and bool(self.dtypes))
        return f"[{', '.join(sizes)}]" if sizes else "scalar" if self.dtypes else ""


class FeatureCollector:
    """Counts every record, and collects feature statistics up to the first failure, which it stores in `error`."""

    def __init__(self, names: Sequence[str] | None = None, checks_text: bool = True):
        self.statistics = FeatureStatistics(checks_text)
        self.records = 0
        self.error: SchemaError | None = None
        self._names = names

    @property
    def has_too_many_keys(self) -> bool:
        return self.error is not None and self.error.code is ErrorCode.TOO_MANY_KEYS

    def collect_block(self, block: Block) -> DecodeResult | None:
        """Collect the statistics of `block`, in any thread. Pass the results to `add` in order."""
        if self.error is not None or not len(block):
            return None
        return decode_block(
            lambda part: self.statistics.collect_payloads(part.payloads, part.locate, self._names), block
        )

    def add(self, block: Block, collected: DecodeResult | None) -> None:
        self.records += len(block)
        if collected is not None and self.error is None:
            try:
                if collected.rows:
                    self.statistics.add(collected.result)
                collected.get_result()
            except SchemaError as error:
                self.error = error.with_traceback(None)

    def collect_blocks(self, blocks: Iterator[Block], threads: int) -> Generator[Block, None, None]:
        """Yield each of `blocks` after adding its statistics."""
        results = ordered_map(
            lambda block: (block, self.collect_block(block)), blocks, threads, lambda block: block.nbytes
        )
        with closing(results):
            for block, collected in results:
                self.add(block, collected)
                yield block


def summarize_features(statistics: FeatureStatistics) -> dict[str, FeatureSummary]:
    features = {}
    for name, key in statistics.get_names().items():
        entry = statistics.keys[key]
        dtypes = [
            "string" if kind == "bytes" and entry.has_bytes and not entry.is_binary else kind
            for kind in entry.first_locations
        ]
        features[name] = FeatureSummary(name, sorted(dtypes), key[1], entry.min_length, entry.max_length, entry.records)
    return features
