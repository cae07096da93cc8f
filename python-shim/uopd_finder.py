"""Lets an unmodified tinygrad find the UOPD device.

tinygrad looks for `UOPDDevice` in the module `tinygrad.runtime.ops_uopd`, which importing this file
provides. uopd.pth imports it whenever Python starts, so it loads nothing until it is asked.
"""

import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest of this file
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class Finder:
    """Finds and loads that one module."""

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name != "tinygrad.runtime.ops_uopd":
            return None
        from importlib.util import spec_from_loader

        return spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from uopd.backend.device import UOPDDevice

        vars(module)["UOPDDevice"] = UOPDDevice


sys.meta_path.append(Finder())
