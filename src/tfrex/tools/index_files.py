from typing import Unpack

from tfrex.api import ReadOptions
from tfrex.inference.write_index import write_index
from tfrex.storage.source_resolution import Source
from tfrex.tools.sources import open_records


def index(
    source: Source,
    *,
    dali: bool = False,
    steps: bool = False,
    overwrite: bool = False,
    **read_options: Unpack[ReadOptions],
) -> list[str]:
    """Call `tfrex.write_index` with the other tools' read options, and return the paths written."""
    files = open_records(source, **read_options).files
    read_options.pop("split", None)
    return write_index(files, dali=dali, steps=steps, overwrite=overwrite, **read_options)  # type: ignore[misc]
