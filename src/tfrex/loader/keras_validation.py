"""Detect a generator that Keras 3 uses as `validation_data`.

Keras stores a generator's first batches and yields them again at the start of every validation, before it continues the
generator. Unless the generator omits these batches in later epochs, each validation repeats some rows and skips others.
"""

import sys
from types import FrameType


def count_replayed_batches(generator_frame: FrameType) -> int:
    """Return how many of a generator's first batches Keras replays, or 0. Call it at the generator's first step."""
    frame = generator_frame.f_back
    while frame is not None:
        if frame.f_code.co_name == "fit" and frame.f_globals.get("__name__", "").startswith("keras."):
            if getattr(frame.f_locals.get("validation_data"), "gi_frame", None) is not generator_frame:
                return 0
            adapter_module = sys.modules["keras.src.trainers.data_adapters.data_adapter_utils"]
            return adapter_module.NUM_BATCHES_FOR_TENSOR_SPEC
        frame = frame.f_back
    return 0
