"""Datasets that TensorFlow Datasets prepared, RLDS episodes among them: their metadata, their steps, and writing."""

from tfrex.tfds.dataset_directory import DatasetDirectory, SplitInfo, find_dataset_directory

__all__ = ["DatasetDirectory", "SplitInfo", "find_dataset_directory"]
