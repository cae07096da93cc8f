"""The pytest plugin through which a part of tinygrad's suite is run."""

from __future__ import annotations

import fnmatch
import json
import os
import urllib.request
from pathlib import Path
from typing import Any

import pytest
import tinygrad.device

import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)

DEVICE = os.environ["DEV"]
EXCUSE = "does not apply to uopd: "
HOST_DEVICES = {"CPU", "DISK", "NPY", "NULL", "PYTHON"}


def pytest_configure() -> None:
    keep_to_one_device()
    vars(urllib.request)["urlopen"] = lambda *_, **__: pytest.skip("it downloads a model or data")


def keep_to_one_device() -> None:
    """Some tests open a GPU by name. tinygrad's own drivers would take it from the daemon."""
    get_class = tinygrad.device.Device.get_class

    def guarded(name: str) -> Any:
        if name.partition(":")[0] not in {DEVICE, *HOST_DEVICES}:
            raise RuntimeError(f"{name} is not opened while {DEVICE} is under test")
        return get_class(name)

    vars(tinygrad.device.Device)["get_class"] = guarded
    tinygrad.device.ALL_DEVICES[:] = [DEVICE]


def excuses() -> dict[str, str]:
    """The reason for each pattern of skips.txt that applies to this run."""
    found, reason = {}, ""
    for line in Path(__file__).with_name("skips.txt").read_text().splitlines():
        if line.startswith(" "):
            found[line.strip()] = reason
        elif line and not line.startswith("#"):
            reason = line
    if DEVICE != "UOPD":
        return {}
    interpreting = os.environ["CONFORMANCE_TIER"] == "interpret"
    return {test: why for test, why in found.items() if interpreting or "to interpret" not in why}


def short_name(node: str) -> str:
    return node.removeprefix("test/backend/")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    part, parts = map(int, os.environ["CONFORMANCE_PART"].split("/"))
    recorded = Path(os.environ["CONFORMANCE_RECORD"]).read_text().splitlines()
    done = {json.loads(line)[0] for line in recorded}
    items[:] = [item for item in items[part::parts] if short_name(item.nodeid) not in done]
    for pattern, reason in excuses().items():
        for item in items:
            if fnmatch.fnmatchcase(short_name(item.nodeid), pattern):
                item.add_marker(pytest.mark.skip(reason=EXCUSE + reason))


failed: set[str] = set()


def record(node: str, outcome: str) -> None:
    """The last line about a test counts."""
    with open(os.environ["CONFORMANCE_RECORD"], "a") as file:
        print(json.dumps([short_name(node), "failed" if node in failed else outcome]), file=file)


def pytest_runtest_logstart(nodeid: str) -> None:
    record(nodeid, "failed")  # which stands if the process dies


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        failed.add(report.nodeid)
    if report.skipped and EXCUSE in str(report.longrepr):
        record(report.nodeid, "inapplicable")
    elif hasattr(report, "wasxfail") and report.skipped:  # it failed, as the suite expects
        record(report.nodeid, "passed")
    elif report.when == "call" or not report.passed:
        record(report.nodeid, report.outcome)
