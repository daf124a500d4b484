"""A progress bar for long passes over the data."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from tfrex.concurrency.locks import Lock

if TYPE_CHECKING:
    import rich.progress

ProgressCallback: TypeAlias = Callable[[int], None]  # Receives the number of bytes read since the previous call.

_DISPLAY_DELAY_SECONDS = 0.5


class Progress:
    """Counts bytes toward `total`, and shows a transient bar on standard error in a terminal or a notebook."""

    _is_bar_visible = False  # Passes can nest, and only one bar fits.

    def __init__(self, label: str, total: int | None):
        self._label, self._total = label, total
        self._completed_bytes = 0
        self._bar: rich.progress.Progress | None = None
        self._lock = Lock()
        is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._show_after = time.monotonic() + _DISPLAY_DELAY_SECONDS if is_interactive else None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._show_after = None
            if self._bar is not None:
                self._bar.stop()
                Progress._is_bar_visible = False

    def advance(self, count: int) -> None:
        if self._show_after is None:
            return
        with self._lock:
            self._completed_bytes += count
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self._completed_bytes)
            elif self._show_after is not None and time.monotonic() > self._show_after and not Progress._is_bar_visible:
                self._show_bar()

    def _show_bar(self) -> None:
        from rich import console, progress

        Progress._is_bar_visible = True
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.DownloadColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(self._label, total=self._total, completed=self._completed_bytes)
        self._bar.start()
