"""Saves the viewer's pages as one self-contained HTML file."""

import base64
import hashlib
import os
from typing import Unpack

from tfrex.api import ReadOptions
from tfrex.concurrency.progress import Progress
from tfrex.errors import CorruptRecordError, Gap
from tfrex.storage.atomic_output import AtomicOutput, write_file
from tfrex.storage.output_validation import check_output_overlap
from tfrex.storage.source_resolution import Source
from tfrex.viewer import pages
from tfrex.viewer.data_source import ViewerDataSource
from tfrex.viewer.images import to_data_url

_MAX_RECORDS = 25
_MAX_TILES = 48
_MAX_STEPS = 50


def save_report(
    source: Source, dest: str | os.PathLike[str], *, overwrite: bool = False, **read_options: Unpack[ReadOptions]
) -> list[Gap]:
    """Save the statistics of all records and a view of the first few. Return the first corrupt ranges skipped."""
    data_source = ViewerDataSource(source, **read_options)
    options = read_options.get("storage_options")
    check_output_overlap(data_source.files, dest, options)
    AtomicOutput(dest, overwrite, options)  # Raises for an existing file before the scan starts.
    with Progress("Reading", data_source.file_bytes) as progress:
        data_source.scan_records(progress.advance)
    if data_source.failure is not None:
        raise data_source.failure
    if data_source.gaps and not data_source.total:
        raise CorruptRecordError(data_source.gaps[0].reason, data_source.gaps[0].path)
    write_file(dest, _render_report(data_source).encode(), overwrite, options)
    return data_source.gaps


def _render_report(data_source: ViewerDataSource) -> str:
    entries, labels = data_source.read_entries(0, _MAX_TILES), data_source.labels
    style, script = pages.read_static_file("viewer.css"), pages.read_static_file("viewer.js")
    policy = f"default-src 'none'; img-src data:; style-src {_compute_csp_hash(style)}; "
    policy += f"script-src {_compute_csp_hash(script)}; form-action 'none'; base-uri 'none'"
    return pages.render(
        "report.html",
        to_data_url,
        root=None,
        data_source=data_source,
        labels=labels,
        stats=data_source.stats,
        is_busy=False,
        table=pages.build_table(entries[:_MAX_RECORDS]),
        gallery=pages.build_gallery(entries, labels),
        record=pages.build_record_view(entries[0], labels, max_steps=_MAX_STEPS) if entries else None,
        style=style,
        script=script,
        policy=policy,
    )


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
