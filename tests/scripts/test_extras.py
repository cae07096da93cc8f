"""The extras, as `uv sync` sees them: it resolves all of them, whichever are asked for."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.slow
def test_all_extras_resolve_together(tmp_path):
    tools = tmp_path / "tools"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tools, "uv"], check=True
    )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for path in ("daemon/cli/release.h", "scripts/packaging/wheel_hook.py"):
        (tmp_path / path).parent.mkdir(parents=True)
        shutil.copy(ROOT / path, tmp_path / path)
    command = [tools / "bin/uv", "lock", "--no-cache", "--python", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
