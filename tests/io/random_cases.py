"""Seeded specs, and records that mostly fit them. A spec is a function of the library, tfrex or TensorFlow."""

import math

import numpy as np

from tests.support import serialize_example

DTYPES = ("int64", "float32", "string")
SHAPES = ([], [], [1], [3], [2, 2], [1, 2, 3], [0], [2, 0])
PARTITIONS = ("RowSplits", "RowLengths", "RowStarts", "RowLimits", "ValueRowIds", "UniformRowLength")
ABSENT = object()


class Case:
    """`context` and `lists` map names to specs, and `payloads` are the records."""

    def __init__(self, seed, sequences, single):
        self.random, self.sequences, self.single = np.random.default_rng(seed), sequences, single
        self.faults = self.pick([0, 0, 0.1])
        self.context, self.lists, self._cells, self._steps = {}, {}, [], []
        makers = [self.fixed, self.fixed, self.var_len, self.ragged]
        for number in range(self.random.integers(not sequences, 4)):
            make = self.pick(makers if sequences else [*makers, self.padded, self.sparse])
            self.context[f"c{number}"], cell = make(f"c{number}", self.pick(DTYPES))
            self._cells.append(cell)
        for number in range(self.random.integers(not self.context, 3) if sequences else 0):
            make = self.pick([self.steps, self.var_len, self.ragged])
            name = f"c{number}" if make == self.var_len else f"s{number}"  # The two parts may share a name.
            self.lists[name], cell = make(name, self.pick(DTYPES), True)
            self._steps.append(cell)
        # TensorFlow's sequence parser refuses some specs for an empty batch.
        self.payloads = [self.record() for _ in range(1 if single else self.random.integers(sequences, 5))]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, dtype, count):
        if dtype == "int64":
            return self.random.integers(-(2**63), 2**63, count) >> self.random.integers(64, size=count)
        if dtype == "float32":
            return np.array(
                [self.pick([np.nan, -np.inf, -0.0, *self.random.normal(size=9)]) for _ in range(count)], "f4"
            )
        return [self.pick([b"", b"a\0", self.random.bytes(5)]) for _ in range(count)]

    def stored(self, dtype, count, may_lack):
        if self.chance(self.faults):
            return self.values(self.pick(DTYPES), self.pick([0, count, count + 1]))
        if self.chance(0.3 if may_lack else self.faults):
            # TensorFlow's sequence parser takes a key without a kind for an empty list, and so ignores its default.
            return ABSENT if self.sequences or self.chance(0.5) else None
        return self.values(dtype, count)

    def record(self):
        context = {key: values for cell in self._cells for key, values in cell().items() if values is not ABSENT}
        lists = {}
        for cell in self._steps:
            steps = [cell() for _ in range(self.random.integers(4))]
            for key in cell() if self.chance(0.9) else ():
                lists[key] = [None if step[key] is ABSENT else step[key] for step in steps]
        return serialize_example({**context, "unasked": [1.5]}, lists)

    def fixed(self, name, dtype):
        shape, default = self.pick(SHAPES), None
        if self.chance(0.5):
            default = self.values(dtype, math.prod(shape) + self.chance(self.faults))
            default = default if dtype == "string" else default.tolist()
            default = default[0] if len(default) == 1 and self.chance(0.5) else default
        return (
            lambda tf: tf.io.FixedLenFeature(shape, getattr(tf, dtype), default),
            lambda: {name: self.stored(dtype, math.prod(shape), default is not None)},
        )

    def padded(self, name, dtype):
        shape, allow_missing = self.pick(SHAPES[:-2]), not self.chance(self.faults)
        padding = self.pick([None, {"int64": -1, "float32": 2, "string": "é"}[dtype]])
        return (
            lambda tf: tf.io.FixedLenSequenceFeature(shape, getattr(tf, dtype), allow_missing, padding),
            lambda: {name: self.stored(dtype, math.prod(shape) * self.random.integers(4), True)},
        )

    def steps(self, name, dtype, is_list):
        shape, allow_missing = self.pick(SHAPES[:-2]), self.chance(0.7)
        default = self.values(dtype, 1)[0] if self.chance(self.faults) else None
        return (
            lambda tf: tf.io.FixedLenSequenceFeature(shape, getattr(tf, dtype), allow_missing, default),
            lambda: {name: self.stored(dtype, math.prod(shape), False)},
        )

    def var_len(self, name, dtype, is_list=False):
        return (
            lambda tf: tf.io.VarLenFeature(getattr(tf, dtype)),
            lambda: {name: self.stored(dtype, self.random.integers(4), True)},
        )

    def sparse(self, name, dtype):
        keys = [f"{name}/z", f"{name}/a"][: self.random.integers(1, 3)]
        sizes, is_sorted = [7, 3][: len(keys)], self.chance(0.3)
        index_key, size = (keys[0], sizes[0]) if len(keys) == 1 and self.chance(0.5) else (keys, sizes)

        def cell():
            coordinates = np.unravel_index(self.random.permutation(math.prod(sizes))[: self.random.integers(5)], sizes)
            return {**dict(zip(keys, coordinates, strict=True)), f"{name}/v": self.values(dtype, len(coordinates[0]))}

        return lambda tf: tf.io.SparseFeature(index_key, f"{name}/v", getattr(tf, dtype), size, is_sorted), cell

    def ragged(self, name, dtype, is_list=False):
        kinds = [self.pick(PARTITIONS) for _ in range(self.random.integers(4))]
        arguments = [self.pick([1, 2, 3]) if kind == PARTITIONS[-1] else f"{name}/{i}" for i, kind in enumerate(kinds)]
        value_key, splits = self.pick([None, f"{name}/v"]), self.pick(["int32", "int64"])
        validate = self.chance(0.5)

        def cell():
            count, cells = self.random.integers(4), {}
            for kind, argument in zip(kinds, arguments, strict=True):
                if kind == "UniformRowLength":
                    count *= argument
                    continue
                lengths = self.random.integers(3, size=count)
                if kind == "ValueRowIds":  # These cannot express empty rows at the end.
                    lengths[-1:] += 1
                cells[argument], count = partition(kind, lengths), lengths.sum()
            values = self.values(dtype, count) if kinds else self.stored(dtype, count, True)
            return {**cells, value_key or name: values}

        def spec(tf):
            partitions = [getattr(tf.io.RaggedFeature, k)(a) for k, a in zip(kinds, arguments, strict=True)]
            return tf.io.RaggedFeature(getattr(tf, dtype), value_key, partitions, getattr(tf, splits), validate)

        return spec, cell


def partition(kind, lengths):
    splits = np.append(0, np.cumsum(lengths, dtype=np.int64))
    forms = {"RowSplits": splits, "RowLengths": np.diff(splits), "RowStarts": splits[:-1], "RowLimits": splits[1:]}
    return forms.get(kind, np.arange(len(lengths)).repeat(np.diff(splits)))


def describe_result(result):
    """A result of either library as plain values. Floats are their bits."""
    if isinstance(result, tuple):
        return [describe_result(part) for part in result]
    if isinstance(result, dict):
        return {name: describe_result(part) for name, part in result.items()}
    if hasattr(result, "dense_shape"):
        return "sparse", describe_result((result.indices, result.values, result.dense_shape))
    if hasattr(result, "row_splits"):
        return "ragged", tuple(result.shape), describe_result((result.values, result.row_splits))
    array = result.numpy()
    array = np.array(array, object) if isinstance(array, bytes) else np.asarray(array)
    return array.dtype.name, array.shape, array.tolist() if array.dtype == object else array.tobytes()
