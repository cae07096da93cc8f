"""The compiler's cache on disk keeps to its limit, and long waits show on a terminal."""

import os
import pty
import subprocess
import sys

from uopd.backend import disk

WAITS = """
import os
from uopd import progress
progress.QUIET_SECONDS = 0
with progress.waiting("preparing"), progress.waiting("fusing", 5) as wait:
    wait.done = 2
    os.read(0, 1)
"""


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "FOLDER", tmp_path)
    monkeypatch.setattr(disk, "MOST_BYTES", 8 * disk.BLOCK_BYTES)
    entries = [tmp_path / f"{number:x}" for number in range(20)]
    for number, entry in enumerate(entries):
        disk.made_for(entry, number.__int__)
        os.utime(entry, (number, number))
        assert disk.read(entries[0]) == [0]
    assert {*tmp_path.iterdir()} == {entries[0], *entries[-5:]}


def test_a_wait_says_what_it_is_for_on_a_terminal_only():
    command, (terminal, its_end) = [sys.executable, "-c", WAITS], pty.openpty()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=its_end) as process:
        shown = b""
        while b"preparing: fusing (2 of 5)" not in shown:
            shown += os.read(terminal, 100)
    assert process.returncode == 0
    assert subprocess.run(command, input=b"", capture_output=True).stderr == b""
    for each in terminal, its_end:
        os.close(each)
