"""The type of the `storage_options` parameter."""

from collections.abc import Mapping
from typing import TypeAlias

# Keyword arguments for an fsspec file system, such as credentials or an endpoint.
StorageOptions: TypeAlias = Mapping[str, object]
