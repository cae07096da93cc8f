"""uopd runs tinygrad programs on a resident GPU worker.

Importing this package loads neither tinygrad, NumPy nor libuopd: each name below brings in its own
module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uopd.freezing import bundle, freeze
    from uopd.frozen import Frozen, load
    from uopd.library import Session, Status, UopdError
    from uopd.resident import attach, publish, unload

__all__ = [
    "Frozen",
    "Session",
    "Status",
    "UopdError",
    "attach",
    "bundle",
    "freeze",
    "load",
    "publish",
    "unload",
]

_HOMES = {
    "Frozen": "frozen",
    "Session": "library",
    "Status": "library",
    "UopdError": "library",
    "attach": "resident",
    "bundle": "freezing",
    "freeze": "freezing",
    "load": "frozen",
    "publish": "resident",
    "unload": "resident",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uopd' has no attribute {name!r}")
    if _HOMES[name] == "freezing":
        with importlib.import_module("uopd.compatibility").fitting_tinygrad():
            importlib.import_module("uopd.freezing")
    value = globals()[name] = getattr(importlib.import_module(f"uopd.{_HOMES[name]}"), name)
    return value
