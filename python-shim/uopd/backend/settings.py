"""The shim's own settings, and a count of what its compiler has done.

Each setting is a list with commas between. It comes from the environment, or from tinygrad's
`Context`.
"""

from __future__ import annotations

import functools
from collections import Counter

from tinygrad.helpers import ContextVar

from uopd.library import UopdError

WITHOUT = ContextVar("UOPD_WITHOUT", "")  # switches that are off
FORCE = ContextVar("UOPD_FORCE", "")  # as Chip.force describes

SCHEDULE_SWITCHES = "flat", "rows", "elements", "streams", "scatter", "tiles", "gangs"
REGION_SWITCHES = "splitting", "channels", "attention", "pairs", "fusion"
SWITCHES = *SCHEDULE_SWITCHES, *REGION_SWITCHES, "cache", "templates"

# How often each rewrite was applied in this process. Tests read it, to show what they reached.
applied: Counter[str] = Counter()


def switched_off() -> tuple[str, ...]:
    return checked_switches(WITHOUT.value)


@functools.cache
def checked_switches(listed: str) -> tuple[str, ...]:
    names = words_of(listed)
    for name in names:
        if name not in SWITCHES:
            raise UopdError(
                f'UOPD_WITHOUT has "{name}", which is no switch; choose from {", ".join(SWITCHES)}'
            )
    return names


def words_of(listed: str) -> tuple[str, ...]:
    return tuple(listed.replace(",", " ").split())
