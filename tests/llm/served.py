"""Runs `python -m uopd.llm` on a small file."""

import contextlib
import os
import re
import subprocess
import sys
from unittest import mock

import small_files

from uopd.llm import command


class Model:
    def __init__(self, daemon, case, *flags):
        self.env = daemon.env
        self.path = small_files.write(daemon.folder / f"{case}.gguf", case)
        self.flags = str(self.path), *flags
        self.command = sys.executable, "-m", "uopd.llm", *self.flags
        self.run("--prompt", "a", "--max-tokens", "1")  # prepares it

    def run(self, *flags, given="", check=True):
        done = subprocess.run(
            [*self.command, *flags], input=given, env=self.env, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def engine(self):
        """Returns a new engine in this process, and its vocabulary."""
        with mock.patch.dict(os.environ, self.env):
            return command.start(command.parse(self.flags))[:2]

    @contextlib.contextmanager
    def serving(self, *flags, **env):
        """Gives the server's address."""
        serve = [*self.command, "--serve", "--port", "0", *flags]
        with subprocess.Popen(
            serve, env=self.env | env, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                yield re.search(r"http://\S+", server.stderr.readline())[0]
            finally:
                server.terminate()
            assert (server.stderr.read(), server.wait()) == ("", 0)
