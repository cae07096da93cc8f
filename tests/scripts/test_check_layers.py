"""The check that includes point down the layers."""

import pytest

from scripts.check_layers import faults


@pytest.mark.parametrize(
    ("includes", "fault"),
    [
        ({"device/drivers/a.c": "device/compile/b.h", "device/compile/b.c": "b.h"}, None),
        ({"device/compile/b.c": "device/drivers/a.h"}, "device/drivers is above device/compile"),
        ({"device/compile/b.c": "../drivers/a.h"}, "device/drivers is above device/compile"),
        ({"device/new/a.c": "device/compile/b.h"}, "is in no layer"),
        (
            {"protocol/base/a.c": "protocol/base/b.h", "protocol/base/b.c": "protocol/base/a.h"},
            "a cycle of includes: protocol/base/",
        ),
    ],
)
def test_an_include_that_points_up_or_closes_a_cycle_is_named(tmp_path, includes, fault):
    for name in ["device/drivers/a.h", "device/compile/b.h", *includes]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'#include "{includes[name]}"\n' if name in includes else "")
    found = list(faults(tmp_path))
    assert [fault in each for each in found] == [True] if fault else not found
