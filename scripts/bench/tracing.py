"""Times each kernel of a frozen step."""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
from typing import Any

from scripts import private_daemon
from uopd.frozen import Frozen

LEAST_STEPS = 4
PAUSE_SECONDS = 0.001  # between steps, so that short ones do not make the trace huge


def traced(step: Frozen, seconds: float) -> Any:
    """Returns the summary of `uopd trace`, for long enough to hold several steps."""
    private_daemon.settle(step.session, step)
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/rows", "w+") as rows:
        flags = "--json", f"--seconds={seconds}"
        command = [private_daemon.binary(), "trace", f"{folder}/trace.json", *flags]
        steps = 0
        with subprocess.Popen(command, stdout=rows) as tracer:
            while tracer.poll() is None:
                step()
                step.session.synchronize()
                steps += 1
                time.sleep(PAUSE_SECONDS)
        rows.seek(0)
        return json.load(rows) if steps >= LEAST_STEPS else traced(step, seconds * LEAST_STEPS)
