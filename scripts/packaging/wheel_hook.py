"""Hatchling's build hook: compiles the daemon and libuopd, and puts them in the wheel."""

import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NEEDS = "make, a C compiler, libuv1-dev and libjansson-dev (as Debian and Ubuntu name them)"


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":
            # Python reads this file only in site-packages. All else is used where it lies.
            build_data["force_include"][str(root / "python-shim/uopd.pth")] = "uopd.pth"
            return

        build = root / "build" / "wheel"
        # Linked statically, the wheel needs only libc on the machine that installs it.
        command = ["make", f"-j{os.cpu_count() or 1}", "BUILD=build/wheel", "STATIC=1", "all"]
        try:
            subprocess.run(
                [*command, f"LDFLAGS=-s {os.environ.get('LDFLAGS', '')}"], cwd=root, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(f"building uopd failed; it needs {NEEDS}") from error

        # The library starts the daemon that lies beside it; the copy among the scripts is for PATH.
        for name in ("uopd", "libuopd.so"):
            build_data["force_include"][str(build / name)] = f"uopd/{name}"
        build_data["shared_scripts"][str(build / "uopd")] = "uopd"
        for package in ("libuv1", "libjansson4"):
            if (notice := Path("/usr/share/doc", package, "copyright")).exists():
                build_data["extra_metadata"][str(notice)] = f"{package}.copyright"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
