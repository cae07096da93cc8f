"""Lets an unmodified tinygrad find the UOPD device.

tinygrad looks for `UOPDDevice` in the module `tinygrad.runtime.ops_uopd`, which importing this file
provides. uopd.pth imports it whenever Python starts, so it loads nothing until it is asked.
"""

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest of this file
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

DEVICE = "tinygrad.runtime.ops_uopd"
# tinygrad imports this for its first rewrite, which is long before it opens a device.
RULE_COMPILER = "tinygrad.uop.upat"
# tinygrad 0.14.0's wheel lacks this package, without which its LLM app cannot be imported.
LLM_KERNELS = "tinygrad.llm.kernels"


class Finder:
    """Provides the device's module. Under DEV=UOPD it also loads the shim along with tinygrad's
    rule compiler, which one of the shim's patches is for. It stands in for a package that is
    missing from tinygrad's wheel."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        if name == DEVICE:
            from importlib.machinery import ModuleSpec

            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name == RULE_COMPILER and os.environ.get("DEV", "").upper().startswith("UOPD"):
            from importlib.machinery import PathFinder

            if spec := PathFinder.find_spec(name, path):
                spec.loader_state, spec.loader = spec.loader, self  # type: ignore[assignment]
            return spec
        if name == LLM_KERNELS:
            from importlib.machinery import ModuleSpec, PathFinder

            stand_in = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            return PathFinder.find_spec(name, path) or stand_in
        return None

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from importlib import import_module

        if module.__name__ == LLM_KERNELS:
            sys.modules[f"{LLM_KERNELS}.amd"] = import_module("uopd.llm_kernels")
            return
        if module.__spec__ and (own_loader := module.__spec__.loader_state):
            own_loader.exec_module(module)
        with import_module("uopd.compatibility").fitting_tinygrad():
            import_module("uopd.backend")
            if module.__name__ == DEVICE:
                vars(module)["UOPDDevice"] = import_module(
                    "uopd.backend.tinygrad.device"
                ).UOPDDevice


sys.meta_path.insert(0, Finder())
