"""An object in a process of its own, whose methods a benchmark calls.

Each line of that process's standard input is a JSON list: a method's name, and its arguments. The
result goes back as one line of JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
from typing import Any


class Failure(Exception):
    """Something that could not be measured. The rest still is."""


class Process:
    """Runs `module`, which calls `answer`. `name` is for messages."""

    def __init__(self, module: str, name: str, env: dict[str, str], timeout: float) -> None:
        command = [sys.executable, "-m", module]
        pipe, self.name, self.timeout = subprocess.PIPE, name, timeout
        self.child = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)

    def ask(self, method: str, *arguments: object) -> Any:
        assert self.child.stdin and self.child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self.child.stdin, flush=True)
        if not select.select([self.child.stdout], [], [], self.timeout)[0]:
            self.child.kill()
            raise Failure(f"{self.name} spent over {self.timeout:g} s in {method}")
        if not (reply := self.child.stdout.readline()):
            raise Failure(f"{self.name} failed in {method}")
        return json.loads(reply)

    def close(self) -> None:
        try:
            self.child.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self.child.kill()


def answer(runner: object) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not be taken for a reply
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), file=replies, flush=True)
