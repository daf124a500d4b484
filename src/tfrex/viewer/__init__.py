"""The dataset viewer: a local server, a standalone HTML report, and the notebook representation."""

from tfrex.viewer.notebook import notebook_html
from tfrex.viewer.report import save_report
from tfrex.viewer.server import Viewer

__all__ = ["Viewer", "notebook_html", "save_report"]
