from contextlib import ExitStack

import pytest

from tests.support import save_records
from tests.viewer.samples import wait_until_indexed
from tfrex.viewer import Viewer


@pytest.fixture
def serve(tmp_path):
    """Return a function that starts a viewer on a source or a list of payloads, and returns its URL."""
    with ExitStack() as stack:

        def start_viewer(source, compression="none", wait=True, **options):
            if isinstance(source, list):
                source = save_records(tmp_path / "data.tfrecord", source, compression)
            url = stack.enter_context(Viewer(source, **options)).url
            if wait:
                wait_until_indexed(url)
            return url

        yield start_viewer
