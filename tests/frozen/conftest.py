from __future__ import annotations

import pytest
from harness import ANY_KIND, Daemon


@pytest.fixture
def cpu(shared_daemons: dict[tuple[str, str], Daemon]) -> Daemon:
    return shared_daemons[ANY_KIND]


@pytest.fixture
def on_cpu(devices: dict[tuple[str, str], str]):
    from tinygrad.helpers import Context, Target

    with Context(DEV=Target(device=devices[ANY_KIND])):
        yield
