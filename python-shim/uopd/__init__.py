"""uopd runs tinygrad programs on a resident GPU worker.

Importing this package loads neither tinygrad, NumPy nor libuopd: each name below brings in its own
module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uopd.library import Session, Status, UopdError

__all__ = ["Session", "Status", "UopdError"]

_HOMES = {"Session": "library", "Status": "library", "UopdError": "library"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uopd' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"uopd.{_HOMES[name]}"), name)
    return value
