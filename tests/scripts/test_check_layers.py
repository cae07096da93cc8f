"""The check that includes and imports point down the layers."""

import pytest

from scripts.check_layers import BACKEND, faults

IR, EMIT = f"{BACKEND}/ir", f"{BACKEND}/emit"
FILES = ["device/drivers/a.h", "device/compile/b.h", f"{IR}/c.py", f"{EMIT}/d.py"]


def found(root, sources):
    for name in {*FILES, *sources}:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(sources.get(name, ""))
    return list(faults(root))


def test_what_points_down_passes(tmp_path):
    sources = {
        "device/drivers/a.c": '#include "a.h"\n#include "device/compile/b.h"\n#include <stdio.h>',
        f"{EMIT}/d.py": "import os\nfrom uopd.backend.ir import c\nfrom uopd import library",
        "python-shim/uopd/library.py": "",
    }
    assert found(tmp_path, sources) == []


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("device/compile/b.c", '#include "device/drivers/a.h"'),
        ("device/compile/b.h", '#  include "../drivers/a.h"'),
        (f"{IR}/c.py", "import uopd.backend.emit.d"),
        (f"{IR}/c.py", "from uopd.backend.emit import d"),
        (f"{IR}/c.py", "from uopd.backend.emit.d import name"),
        (f"{IR}/c.py", "def later():\n    from ..emit import d"),
    ],
)
def test_what_points_up_is_named(tmp_path, file, source):
    (fault,) = found(tmp_path, {file: source})
    assert fault.startswith(file) and "is above" in fault


@pytest.mark.parametrize("file", ["device/new/a.c", "daemon/loose.c", f"{BACKEND}/loose.py"])
def test_a_file_outside_the_layers_is_named(tmp_path, file):
    (fault,) = found(tmp_path, {file: ""})
    assert fault.startswith(f"{file}: it is in no layer")


@pytest.mark.parametrize(
    "sources",
    [
        {
            "daemon/exec/x.c": '#include "daemon/exec/y.h"',
            "daemon/exec/y.c": '#include "daemon/exec/x.h"',
        },
        {f"{IR}/x.py": "from . import y", f"{IR}/y.py": "from uopd.backend.ir.x import name"},
        {"python-shim/uopd/x.py": "import uopd.backend.ir.c", f"{IR}/c.py": "import uopd.x"},
    ],
)
def test_a_cycle_is_named(tmp_path, sources):
    (fault,) = found(tmp_path, sources)
    assert fault.startswith("a cycle: ") and "/x ->" in fault
