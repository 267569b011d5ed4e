import importlib
import shutil
import sys

import mlx.core  # noqa: F401 - loads the library that the extension links to
import pytest


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="nothing is compiled here")
def test_the_kernels_were_built():
    """An install survives a failed build, and most tests would then be skipped and not fail."""
    assert "portable" in importlib.import_module("threaded_engine.backend.kernels._native").supported_isas()
