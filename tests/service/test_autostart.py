"""How a client with no socket named finds a daemon, or starts one."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import trials
from harness import BINARY

from uopd.library import Batch, Call, Session, UopdError, View

PRINT_SERVER = "import uopd; session = uopd.Session(); print(session.status()['pid'], flush=True)"


def listener_pid(path):
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) != 0:
            return None
        return struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


@pytest.fixture(autouse=True)
def sockets(folder, monkeypatch):
    """Lists the test's default sockets, and at its end stops the daemons behind them."""
    monkeypatch.setenv("UOPD_IDLE_EXIT", "20")

    def find():
        return list(folder.glob("uopd/*.sock"))

    yield find
    for pid in filter(None, map(listener_pid, find())):
        with suppress(ProcessLookupError):  # it may have been leaving already
            os.kill(pid, signal.SIGTERM)


def server_of_a_script(**variables):
    command, env = [sys.executable, "-c", PRINT_SERVER], {**os.environ, **variables}
    return int(subprocess.check_output(command, env=env, timeout=15))


def test_a_named_socket_with_nothing_listening_is_an_error(folder, monkeypatch, sockets):
    monkeypatch.setenv("UOPD_SOCKET", f"{folder}/first,{folder}/second")
    with pytest.raises(UopdError, match=f"no daemon is listening on {folder}/first;"):
        Session()
    assert not sockets()


def test_the_daemon_keeps_none_of_its_starters_pipes_or_folders():
    reader, writer = os.pipe()
    command = [sys.executable, "-c", PRINT_SERVER]
    done = subprocess.run(command, capture_output=True, pass_fds=[writer], timeout=15, check=True)
    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""
    os.close(reader)
    assert os.readlink(f"/proc/{int(done.stdout)}/cwd") == "/"


def test_the_daemon_compiles_after_its_starters_temporary_folder_is_gone(folder):
    (temporary := folder / "temporary").mkdir()
    server = server_of_a_script(TMPDIR=str(temporary), PATH=str(temporary), A_SECRET="secret")
    temporary.rmdir()
    assert b"secret" not in Path(f"/proc/{server}/environ").read_bytes()
    with Session() as session:
        program = session.program_create("%0 = buffer i32 1\n%1 = const i32 0\nstore %0 %1 %1")
        batch = Batch([Call(program, 1)], [View(session.buffer_create(4), 0, 0, 4)])
        session.run(batch, timed=True)
        assert session.status()["items"]["compiled"] == 1


def test_ctrl_c_in_the_starter_spares_other_clients(spawn):
    command = [sys.executable, "-c", PRINT_SERVER + "; input()"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    starter = spawn(command, start_new_session=True, **pipes)
    server = int(starter.stdout.readline())
    with Session() as session:
        os.killpg(starter.pid, signal.SIGINT)
        starter.wait(10)
        trials.check_arithmetic(session)
    assert server_of_a_script() == server


def test_sixteen_scripts_at_once_start_one_daemon(spawn):
    command = [sys.executable, "-c", f"import uopd.library; input(); {PRINT_SERVER}"]
    scripts = [spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(16)]
    time.sleep(0.5)
    for script in scripts:
        os.write(script.stdin.fileno(), b"\n")
    assert len({int(script.stdout.readline()) for script in scripts}) == 1


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_scripts_that_see_different_cards_get_different_daemons(variable):
    servers = {value: server_of_a_script(**{variable: value}) for value in ("0", "1", "")}
    assert len({*servers.values(), server_of_a_script()}) == 4
    assert server_of_a_script(**{variable: "1"}) == servers["1"]
    environment = Path(f"/proc/{servers['1']}/environ").read_bytes().split(b"\0")
    assert f"{variable}=1".encode() in environment


def test_a_failed_start_gives_the_daemons_own_reason(monkeypatch):
    monkeypatch.setenv("UOPD_DEVICE", "abacus")
    with pytest.raises(UopdError, match=r"the daemon did not start: .*abacus"):
        Session()
    monkeypatch.setenv("UOPD_TIER", "fast")
    with pytest.raises(UopdError, match='did not start: there is no tier "fast"'):
        Session()
    monkeypatch.setenv("UOPD_BINARY", "/nonexistent/uopd")
    with pytest.raises(UopdError, match="/nonexistent/uopd cannot be started"):
        Session()


def test_the_daemon_beside_the_library_is_the_one_started(monkeypatch):
    monkeypatch.delenv("UOPD_BINARY", raising=False)
    started = Path(f"/proc/{server_of_a_script()}/exe").resolve()
    assert started == Path(os.environ["UOPD_LIBRARY"]).resolve().with_name("uopd")


def test_a_killed_daemon_is_replaced(sockets):
    first = server_of_a_script()
    (path,) = sockets()
    os.kill(listener_pid(path), signal.SIGKILL)
    assert trials.eventually(lambda: listener_pid(path) is None)
    assert server_of_a_script() != first


def test_a_quiet_session_outlasts_the_idle_time_and_then_the_daemon_leaves(monkeypatch, sockets):
    monkeypatch.setenv("UOPD_IDLE_EXIT", "1")
    with Session() as session:
        view = trials.upload(session, [1, 2, 3])
        time.sleep(2.2)
        assert trials.download(session, view) == [1, 2, 3]
    assert trials.eventually(lambda: not sockets())


def test_an_idle_daemon_stays_for_a_client_that_is_connecting(monkeypatch, sockets):
    monkeypatch.setenv("UOPD_IDLE_EXIT", "1")
    server = server_of_a_script()
    (path,) = sockets()
    with open(f"{path}.dial") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert trials.eventually(lambda: not Path(f"/proc/{server}").exists())
        trials.check_arithmetic(Session(path))


def test_the_users_daemon_comes_before_the_systems(folder, monkeypatch, spawn, sockets):
    monkeypatch.delenv("UOPD_DEVICE")
    (folder / "system").mkdir()
    for flags in (["--socket", folder / "system" / "uopd.sock"], []):
        daemon = spawn([BINARY, "serve", "--device", "cpu", *flags], stderr=subprocess.PIPE)
        assert b"listening" in daemon.stderr.readline()
        status = Path(f"/proc/{server_of_a_script()}/status").read_text()
        assert f"PPid:\t{daemon.pid}\n" in status


def test_a_default_directory_that_others_can_write_to_is_refused(folder):
    (folder / "uopd").mkdir()
    (folder / "uopd").chmod(0o777)
    with pytest.raises(UopdError, match="only you can write to"):
        Session()


@pytest.mark.parametrize(("step", "advice"), [(1, b"restart the daemon"), (-1, b"upgrade the")])
def test_a_client_of_another_version_is_told_so_at_the_handshake(daemon, step, advice):
    with trials.RawClient(daemon.socket) as client:
        kind, body = client.greet(trials.VERSION + step)
    assert kind == trials.ERROR and advice in body
