"""TFDS folders made from the format's description, with none of tfrex's writers."""

import json

from tests.support import save_records, serialize_example

PACKAGE = "tensorflow_datasets.core.features."


def tensor(dtype="int64", shape=(), name="tensor_feature.Tensor", **more):
    content = {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, **more}
    return {"pythonClassName": PACKAGE + name, "tensor": content}


def sequence(feature, length=-1):
    content = {"feature": feature, "length": str(length)}
    return {"pythonClassName": f"{PACKAGE}sequence_feature.Sequence", "sequence": content}


def features_dict(**features):
    return {"pythonClassName": f"{PACKAGE}features_dict.FeaturesDict", "featuresDict": {"features": features}}


def make_directory(directory, splits, features=None, **info):
    """`splits` holds the payloads of each shard. A number stands for a record with that `n`."""
    directory.mkdir(parents=True, exist_ok=True)
    for split, shards in splits.items():
        for index, payloads in enumerate(shards):
            payloads = [serialize_example(n=[payload]) if isinstance(payload, int) else payload for payload in payloads]
            save_records(directory / f"data-{split}.tfrecord-{index:05}-of-{len(shards):05}", payloads)
    listed = [{"name": name, "shardLengths": [str(len(shard)) for shard in shards]} for name, shards in splits.items()]
    (directory / "dataset_info.json").write_text(json.dumps({"name": "data", "splits": listed, **info}))
    (directory / "features.json").write_text(json.dumps(features or features_dict(n=tensor())))
    return directory


def edit_split(directory, **changes):
    info = json.loads((directory / "dataset_info.json").read_text())
    info["splits"][0] |= changes
    (directory / "dataset_info.json").write_text(json.dumps(info))
