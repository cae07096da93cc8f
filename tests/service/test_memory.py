"""The daemon grants only memory that there is, and gives back what no one uses."""

import re
from pathlib import Path

import pytest
import trials
from frozen import models

import uopd
from uopd import Status, UopdError

MIB = 1 << 20


def available():
    return int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


def test_the_cpu_grants_no_more_memory_than_is_available(daemon):
    """No buffer is touched, so none of this takes any."""
    with daemon.session() as session:
        whole = min(available(), session.device.memory)
        with pytest.raises(UopdError, match="out of device memory") as failure:
            session.buffer_create((whole + session.device.memory) // 2 - 4 * MIB)
        assert failure.value.status == Status.NO_MEMORY
        with pytest.raises(UopdError, match="to spare"):
            for _ in range(80):
                session.buffer_create(whole // 64)


def test_unloaded_memory_goes_back_while_a_client_calls_often(daemon, folder):
    uopd.publish("large", models.rows(folder / "m.json", 2, ballast=2 * MIB), socket=daemon.socket)
    with daemon.session() as session:
        trials.check_arithmetic(session)
        before = session.status()["bytes_reserved"]
        uopd.unload("large", daemon.socket)

        def has_shrunk():
            trials.check_arithmetic(session)
            return session.status()["bytes_reserved"] <= before - 8 * MIB

        assert trials.eventually(has_shrunk, 10)
