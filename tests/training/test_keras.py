"""`Loader.repeat` under the real Keras 3."""

import json
import os

import numpy as np
import pytest

import tfrex
from tests.support import import_optional_dependency, run_python

pytestmark = pytest.mark.partner

ROW_COUNT, BATCH_SIZE, EPOCH_COUNT = 22, 4, 3
SCRIPT = f"""
import json, sys
import keras, tfrex

class RecordingModel(keras.Model):
    def call(self, inputs):
        return inputs

    def train_step(self, data):
        ids["train"].extend(keras.ops.convert_to_numpy(data[0]).tolist())
        return {{}}

    def test_step(self, data):
        ids["validation"].extend(keras.ops.convert_to_numpy(data[0]).tolist())
        return {{}}

ids, model = {{"train": [], "validation": []}}, RecordingModel()
train, validation = (
    tfrex.Loader(tfrex.open(sys.argv[1]), {BATCH_SIZE}, transform=lambda batch, rng: (batch["id"], batch["id"]))
    for _ in range(2)
)
model.compile(loss="mse", run_eagerly=True, jit_compile=False)
model.fit(
    train.repeat(), steps_per_epoch=len(train), epochs={EPOCH_COUNT}, shuffle=False, verbose=0,
    validation_data=validation.repeat(), validation_steps=len(validation),
)
print(json.dumps(ids))
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "data"
    tfrex.write(path, {"id": np.arange(ROW_COUNT)})
    return path


@pytest.fixture(scope="module", params=["tensorflow", "torch"])
def recorded_ids(request, path):
    import_optional_dependency(request.param)
    return json.loads(run_python(SCRIPT, path, env=os.environ | {"KERAS_BACKEND": request.param}))


def test_training_receives_consecutive_epochs(recorded_ids, path):
    loader = tfrex.Loader(tfrex.open(path), BATCH_SIZE)
    expected = np.concatenate([batch["id"] for _ in range(EPOCH_COUNT) for batch in loader])
    assert recorded_ids["train"] == expected.tolist()


def test_each_validation_receives_each_row_once(recorded_ids):
    validations = np.reshape(recorded_ids["validation"], (EPOCH_COUNT, ROW_COUNT))
    assert np.sort(validations).tolist() == [list(range(ROW_COUNT))] * EPOCH_COUNT
