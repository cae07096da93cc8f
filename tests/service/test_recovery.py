"""The service comes back by itself, and trouble with the compiler or its cache costs only time."""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import trials
from harness import BINARY
from trials import eventually, footprint

from uopd.library import Session, Status, UopdError

COMPILER = shutil.which("clang") or "cc"


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def check_compiled(daemon, factor=3):
    """Runs a program on a daemon of the compile tier, and returns its status."""
    with daemon.session() as session:
        trials.check_arithmetic(session, factor)
        status = session.status()
    assert status["items"]["compiled"] + status["items"]["native"] > 0
    return status


def compiler_that(folder, misdeed):
    """An environment whose compiler first runs `misdeed`, while the file `broken` exists."""
    script = folder / "compiler"
    script.write_text(
        f'#!/bin/sh\nif [ -e {folder}/broken ]; then {misdeed}; fi\nexec {COMPILER} "$@"\n'
    )
    script.chmod(0o755)
    return {"UOPD_COMPILER": str(script)}


def test_a_crashed_server_fails_its_clients_and_is_replaced_behind_the_same_socket(daemon):
    for _ in range(3):
        with daemon.session() as session:
            server = session.status()["pid"]
            trials.start_endless(session)
            os.kill(server, signal.SIGKILL)
            with pytest.raises(UopdError) as caught:
                session.synchronize()
        assert caught.value.status == Status.DISCONNECTED
    trials.check_arithmetic(daemon.session())
    assert re.findall(r"new server in (\d+) ms", daemon.log()) == ["25", "50", "100"]


def test_the_server_does_not_outlive_its_supervisor(daemon):
    server = daemon.status()["pid"]
    daemon.process.kill()
    daemon.kill()
    assert eventually(lambda: is_gone(server))


def test_sigterm_finishes_the_work_that_was_sent(start_daemon):
    daemon = start_daemon("cpu", "interpret", "--workgroups=1")
    with daemon.session() as session, daemon.session() as idler:
        view = trials.upload(session, [0] * 32)
        count = trials.one_call(session.program_create(trials.affine(32, 1)), [view, view], 1)
        long = trials.one_call(session.program_create(trials.MANY_BLOCKS), [view])
        long.calls[0].block_limit = 20_000_000  # which lasts until the daemon is draining
        session.run(long)
        assert eventually(lambda: idler.status()["items"]["interpreted"])
        for _ in range(100):
            session.run(count)
        daemon.process.terminate()
        assert eventually(lambda: not os.path.exists(daemon.socket))
        assert trials.download(session, view) == [20_000_099] + [100] * 31
        assert daemon.process.wait(8) == 0
        with pytest.raises(UopdError, match="shutting down"):
            idler.synchronize()


def test_a_second_signal_does_not_wait_for_the_drain(daemon):
    with daemon.session() as session:
        trials.start_endless(session)
        assert eventually(lambda: not daemon.status()["parked"])
        daemon.process.terminate()
        assert eventually(lambda: not os.path.exists(daemon.socket))
        daemon.process.terminate()
        daemon.process.wait(5)
        daemon.kill()
        with pytest.raises(UopdError):
            session.synchronize()


def test_with_no_work_the_worker_parks_and_the_daemon_uses_no_cpu(daemon):
    with daemon.session() as session:
        trials.check_arithmetic(session)
        time.sleep(1)
        status = session.status()
        assert status["parked"]
        before = footprint(status["pid"]).cpu_seconds
        time.sleep(1.5)
        assert footprint(status["pid"]).cpu_seconds - before < 0.025


@pytest.mark.parametrize(
    "misdeed",
    ["kill -SEGV $$", "exit 1", "echo rubbish; exit 0", "exec sleep 60"],
    ids=["crashes", "fails", "makes nothing", "hangs"],
)
@pytest.mark.parametrize("tier", ["auto", "compile"])
def test_a_bad_compiler_costs_only_time(start_daemon, folder, tier, misdeed):
    env = compiler_that(folder, misdeed)
    daemon = start_daemon("cpu", tier, "--limit", "compile_seconds=2", env=env)
    daemon.status()
    (folder / "broken").touch()
    with daemon.session() as session:
        view = trials.upload(session, [0] * 32)
        count = trials.one_call(session.program_create(trials.affine(32, 1)), [view, view], 1)
        for _ in range(500):
            session.run(count)
        assert trials.download(session, view) == [500] * 32
        assert eventually(lambda: not session.status()["compiling"])
        assert session.status()["items"]["compiled"] == 0
        (folder / "broken").unlink()
        fresh = trials.one_call(session.program_create(trials.affine(32, 2)), [view, view], 0)
        session.run(fresh, timed=True)
        assert trials.download(session, view) == [1000] * 32
        assert session.status()["items"]["interpreted"] == 500


def test_a_lasting_lack_of_a_compiler_is_told_once_and_shown(start_daemon, folder):
    daemon = start_daemon("cpu", "compile", env={"UOPD_COMPILER": str(folder / "absent")})
    script = "from tinygrad import Tensor\nfor n in 2, 3, 4: print((Tensor([1, 2]) * n).tolist())"
    done = daemon.run(script)
    assert done.stdout.splitlines() == ["[2, 4]", "[3, 6]", "[4, 8]"]
    assert done.stderr.count("absent") == 1 and "absent" in daemon.status()["compiler_trouble"]


def test_status_says_what_it_waits_for(daemon, spawn):
    server = daemon.status()["pid"]
    os.kill(server, signal.SIGSTOP)
    try:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        status = spawn([BINARY, "status", "--socket", daemon.socket], **pipes)
        assert select.select([status.stderr], [], [], 10)[0]
        assert "waiting for the daemon" in status.stderr.readline()
    finally:
        os.kill(server, signal.SIGCONT)
    assert status.wait(10) == 0


def test_a_compilers_bad_output_is_not_cached(start_daemon, folder):
    env = compiler_that(folder, '[ "$1" = --version ] || exit 0')
    env["XDG_CACHE_HOME"] = str(folder / "cache")
    (folder / "broken").touch()
    trials.check_arithmetic(start_daemon("cpu", "compile", env=env).session())
    (folder / "broken").unlink()
    check_compiled(start_daemon("cpu", "compile", env=env))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:200] + bytes(byte ^ 0x55 for byte in data[200:]),
    ],
    ids=["emptied", "truncated", "altered"],
)
def test_a_corrupt_cache_entry_is_compiled_again(start_daemon, folder, damage):
    env = {"XDG_CACHE_HOME": str(folder / "cache")}
    check_compiled(start_daemon("cpu", "compile", env=env))
    entries = [path for path in (folder / "cache").rglob("*") if path.is_file()]
    assert entries
    for entry in entries:
        replacement = entry.with_name("replacement")
        replacement.write_bytes(damage(entry.read_bytes()))
        replacement.replace(entry)
    assert check_compiled(start_daemon("cpu", "compile", env=env))["compiles"] > 0
    assert check_compiled(start_daemon("cpu", "compile", env=env))["compiles"] == 0


def test_a_cache_that_cannot_be_made_costs_only_time(start_daemon, folder):
    (folder / "file").touch()
    check_compiled(start_daemon("cpu", "compile", env={"XDG_CACHE_HOME": f"{folder}/file/cache"}))


@pytest.mark.parametrize("trouble", ["cat /dev/zero >filler", "mount -o remount,ro ."])
def test_a_full_or_read_only_cache_costs_only_time(folder, spawn, trouble):
    isolate = ["unshare", "--map-root-user", "--mount"]
    (folder / "cache").mkdir()
    mount = f"mount -t tmpfs -o size=64k tmpfs {folder}/cache"
    if subprocess.run([*isolate, "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("this user may not mount a small file system in a namespace")
    serve = f"{BINARY} serve --tier compile --socket {folder}/socket"
    script = f"{mount} && cd {folder}/cache && {trouble} 2>/dev/null; exec {serve}"
    daemon = spawn([*isolate, "sh", "-c", script], stderr=subprocess.PIPE)
    assert b"listening" in daemon.stderr.readline()
    with Session(folder / "socket") as session:
        for factor in (3, 5):
            trials.check_arithmetic(session, factor)
        assert session.status()["items"]["interpreted"] == 0
