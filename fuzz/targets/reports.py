"""The kernels behind `tfrex cat` and `tfrex stats` must report the values that protobuf decodes.

Inputs are the decoder's. Any record that is not an Example goes to the functions that describe other bytes.
"""

import base64
import io
import json
import math
import struct

from fuzz import reference, wire
from fuzz.inputs import encode_frames
from fuzz.targets import decoder
from tfrex.convert.jsonl.writer import format_json_lines
from tfrex.formatting.content import format_preview
from tfrex.formatting.wire_fields import describe_payload
from tfrex.kernels.common.spans import Spans
from tfrex.records.block import Block
from tfrex.tools.compute_stats import stats

MAX_BYTES = 1024
mutate_input, generate_seeds = decoder.mutate_input, decoder.generate_seeds


def check_input(data):
    fields, remainder = wire.split_fields(data)
    payloads = [body for _, body in fields] + [remainder]
    messages = {payload: reference.parse_record(payload) for payload in payloads}
    valid_payloads = [payload for payload in payloads if messages[payload] is not None]
    for payload in set(payloads) - set(valid_payloads):
        assert not reference.has_control_characters("".join([*describe_payload(payload), format_preview(payload)]))
    # The tests of these tools cover feature lists by value. Here they must only not crash.
    contexts = [
        {key: _get_values(feature) for key, feature in messages[payload].context.feature.items()}
        for payload in valid_payloads
    ]
    _check_json(valid_payloads, contexts)
    _check_stats(payloads, contexts)


def _get_values(feature):
    return (kind := feature.WhichOneof("kind")) and list(getattr(feature, kind).value)


def _check_json(payloads, contexts):
    lines = b"".join(format_json_lines([Block.from_payloads(Spans.of(payloads))])).decode().split("\n")[:-1]
    for line, context in zip(lines, contexts, strict=True):
        assert not reference.has_control_characters(line)
        row = json.loads(line)
        assert repr({key: _from_json(row[key]) for key in context}) == repr(context)


def _from_json(value):
    """Return a feature's values from its JSON form, or None."""
    if isinstance(value, list):
        return [item for part in value for item in _from_json(part)]
    if isinstance(value, dict):
        ((tag, inner),) = value.items()
        if tag == "$float":
            return [math.nan if inner.startswith("0x") else float(inner)]
        return [base64.b64decode(inner, validate=True)] if tag == "$base64" else _from_json(inner)
    if isinstance(value, float):
        return list(struct.unpack("f", struct.pack("f", value)))
    return None if value is None else [value.encode() if isinstance(value, str) else value]


def _check_stats(payloads, contexts):
    result = stats(io.BytesIO(encode_frames(*payloads)), threads=1)
    assert result.records == len(payloads)
    for key in {key for context in contexts for key in context}:
        lists = [context[key] for context in contexts if context.get(key) is not None]
        values, feature = [value for values in lists for value in values], result.features[key]
        assert (feature.present, sum(kind.count for kind in feature.kinds)) == (len(lists), len(values))
        for kind in feature.kinds:
            if kind.numbers is not None:
                expected_type = int if kind.dtype == "int64" else float
                finite = [value for value in values if type(value) is expected_type and math.isfinite(value)]
                assert (kind.numbers.min, kind.numbers.max) == (min(finite, default=None), max(finite, default=None))
                assert sum(kind.numbers.histogram.counts) == len(finite)
