"""The tests' handle on the stand-in, whose side of it stand_in.h describes."""

import os
import re
import subprocess
from contextlib import ExitStack

from code_object import CodeObject
from harness import BINARY, Daemon

TARGETS = ("gfx1100", "gfx1201", "gfx942")
OUT_OF_MEMORY, INVALID_DEVICE, ILLEGAL_ADDRESS, UNKNOWN, ABORT = 2, 101, 700, 999, -1


def check_rules(output):
    assert not re.search("^stand-in:", output, re.MULTILINE), output


class Card(ExitStack):
    def __init__(self, rocm, folder):
        super().__init__()
        self.folder = folder
        self.env = {
            "ROCM_PATH": str(rocm),
            "XDG_CACHE_HOME": str(rocm / "cache"),
            "STAND_IN_FOLDER": str(folder),
            "STAND_IN_TARGET": TARGETS[0],
            "CUDA_VISIBLE_DEVICES": "",  # "auto" would prefer a real card
        }

    def serve(self, tier="auto", *flags, device="hip"):
        """A daemon that ends with the test, and must then have broken no rule."""
        daemon = self.enter_context(Daemon(device, tier, *flags, env=self.env))
        self.callback(lambda: check_rules(daemon.log()))
        return daemon

    def uopd(self, *arguments):
        """Runs a command to its end, and returns its exit code and all that it printed."""
        done = subprocess.run(
            [BINARY, *arguments],
            env={**os.environ, **self.env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        check_rules(done.stdout)
        return done.returncode, done.stdout

    def fail(self, call, nth=1, code=UNKNOWN):
        (self.folder / "draft").write_text(f"{call} {nth} {code}")
        (self.folder / "draft").rename(self.folder / "fail")

    @property
    def has_failed(self):
        return not (self.folder / "fail").exists()

    def calls(self):
        return (self.folder / "calls").read_text().split()

    def code_objects(self, kernel):
        """Those that were loaded, oldest first."""
        objects = map(CodeObject, sorted(self.folder.glob("*.co")))
        return [code for code in objects if code.kernel == kernel]
