"""This folder must have no __init__.py, or it would hide the `onnx` package from the tests."""

from __future__ import annotations

import pytest
from harness import ANY_KIND
from onnx_files import Files
from tinygrad.helpers import Context, Target


@pytest.fixture
def files(shared_daemons, devices, tmp_path):
    with Context(DEV=Target(device=devices[ANY_KIND])):
        yield Files(tmp_path, shared_daemons[ANY_KIND])
