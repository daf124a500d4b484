"""tfrex reads the files that TensorFlow writes, and the reverse."""

import pytest
from hypothesis import given, settings

import tfrex
from tests.core.reference import assert_every_interface_agrees, generate_records
from tests.support import import_optional_dependency, run_python, serialize_example

pytestmark = pytest.mark.partner
COMPRESSIONS = ["", "GZIP", "ZLIB"]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@settings(max_examples=25)
@given(records_features=generate_records())
def test_files_round_trip_through_tensorflow(tmp_path_factory, compression, records_features):
    tf, directory = import_optional_dependency("tensorflow"), tmp_path_factory.mktemp("round_trip")
    payloads = [serialize_example(context, lists) for context, lists in records_features]
    messages = list(map(tf.train.SequenceExample.FromString, payloads))
    with tf.io.TFRecordWriter(str(directory / "tensorflow"), compression) as writer:
        for message in messages:
            writer.write(message.SerializeToString())
    assert_every_interface_agrees(directory / "tensorflow", payloads)

    for name, data in [("rows", tfrex.read(directory / "tensorflow")), ("messages", messages)]:
        tfrex.write(directory / name, data, compression=compression)
        assert list(tf.data.TFRecordDataset(str(directory / name), compression).as_numpy_iterator()) == payloads


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_tensorflow_reads_a_stream_of_many_chunks(tmp_path, compression):
    tf = import_optional_dependency("tensorflow")
    result = tfrex.write(tmp_path / "data", {"n": range(200_000)}, compression=compression, shards=2)
    batches = tf.data.TFRecordDataset(result.paths, compression).batch(200_000)
    parsed = tf.io.parse_example(next(iter(batches)), {"n": tf.io.FixedLenFeature([], tf.int64)})
    assert parsed["n"].numpy().tolist() == list(range(200_000))


@pytest.mark.parametrize("modules", ["tfrex.train, tensorflow", "tensorflow, tfrex.train"])
def test_import_in_either_order(modules):
    import_optional_dependency("tensorflow")
    code = f"""import io, {modules}
example = tfrex.train.Example(features={{"feature": {{"a": {{"int64_list": {{"value": [7]}}}}}}}})
file = io.BytesIO()
tfrex.write(file, [tensorflow.train.Example.FromString(example.SerializeToString())])
print(tfrex.open(io.BytesIO(file.getvalue())).to_arrow()["a"][0])"""
    assert run_python(code) == "7\n"
