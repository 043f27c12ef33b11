import importlib
import sys
from pathlib import Path

import pytest

PLUGIN = Path(__file__).parent / "plugin"
WITH_PLUGIN = {"PYTHONPATH": str(PLUGIN)}

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.fixture
def imitation(monkeypatch):
    """The plug-in, installed. While it is, `device="auto"` means its device."""
    monkeypatch.syspath_prepend(PLUGIN)
    module = importlib.import_module("imitation")
    module.reset()
    return module
