"""A shuffled epoch of batches, against shuffle buffers."""

import numpy as np

from benchmarks.environments import TENSORFLOW, TFRECORD
from benchmarks.libraries import tf_data, tfrex_jobs
from benchmarks.libraries.counting import count_batch_records
from benchmarks.process import CORE_COUNT
from benchmarks.tables import Candidate, Comparison
from benchmarks.workloads import EMBEDDINGS, GZIP, IMAGES, TABULAR, TINY, TOKENS

SHUFFLE_BUFFER_SIZE = 1024


def get_batch_size(workload):
    return min(256, workload.batch_size)


def prepare_tfrex(workload):
    import tfrex

    dataset = tfrex_jobs.open_dataset(workload)
    len(dataset)  # The index is built once for all epochs, and has its own suite.
    loader = tfrex.Loader(dataset, batch_size=get_batch_size(workload), shuffle=True)
    return lambda: count_batch_records(loader, workload)


def prepare_tf_data(workload, **setting):
    dataset = tf_data.build_pipeline(workload, get_batch_size(workload), shuffle=SHUFFLE_BUFFER_SIZE, **setting)
    return lambda: count_batch_records(dataset.as_numpy_iterator(), workload)


def prepare_tfrecord(workload, workers):
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils import data

    compression = "gzip" if workload.gzip else None
    ragged = [feature.name for feature in workload.features if None in feature.shape]

    class ShardDataset(data.IterableDataset):
        def __iter__(self):
            worker = data.get_worker_info()
            for path in workload.paths[worker.id :: workers] if worker else workload.paths:
                yield from TFRecordDataset(
                    path, None, shuffle_queue_size=SHUFFLE_BUFFER_SIZE, compression_type=compression
                )

    def collate_rows(rows):
        joined = {name: np.concatenate([row.pop(name) for row in rows]) for name in ragged}
        return data.default_collate(rows) | joined

    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = data.DataLoader(ShardDataset(), get_batch_size(workload), collate_fn=collate_rows, **options)
    return lambda: count_batch_records(loader, workload)


TABLES = [
    Comparison(
        "Shuffled epoch",
        "`Loader` with its full shuffle, against `tf.data` with a shuffle buffer of only 1,024 records; NumPy batches "
        "of 256 (images: 64). `tfrecord`'s PyTorch dataset, with the same buffer and no checksums, is a reference.",
        targets={TINY: (3, 6), TABULAR: (5, 8), TOKENS: (5, 8), EMBEDDINGS: (4, 6), IMAGES: (6, 10), GZIP: (3, 5)},
        subject=Candidate("tfrex", prepare_tfrex),
        peers=[Candidate("tf.data", prepare_tf_data, TENSORFLOW, tf_data.SETTINGS)],
        references=[Candidate("tfrecord", prepare_tfrecord, TFRECORD, {"workers": [0, CORE_COUNT]})],
    )
]
