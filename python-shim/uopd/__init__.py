"""uopd runs tinygrad programs on a resident GPU worker.

Importing this package loads neither tinygrad, NumPy nor libuopd: each name below brings in its own
module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uopd.freezing import freeze
    from uopd.frozen import Frozen, load
    from uopd.library import Session, Status, UopdError

__all__ = ["Frozen", "Session", "Status", "UopdError", "freeze", "load"]

_HOMES = {
    "Frozen": "frozen",
    "Session": "library",
    "Status": "library",
    "UopdError": "library",
    "freeze": "freezing",
    "load": "frozen",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uopd' has no attribute {name!r}")
    if _HOMES[name] == "freezing":
        with importlib.import_module("uopd.compatibility").fitting_tinygrad():
            importlib.import_module("uopd.freezing")
    value = globals()[name] = getattr(importlib.import_module(f"uopd.{_HOMES[name]}"), name)
    return value
