from __future__ import annotations

import pytest
from harness import Daemon


@pytest.fixture
def cpu(shared_daemons: dict[tuple[str, str], Daemon]) -> Daemon:
    return shared_daemons["cpu", "interpret"]
