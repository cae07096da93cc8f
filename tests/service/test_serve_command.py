"""`uopd serve` and `uopd status` as commands: their arguments, the socket, and starting."""

import grp
import json
import os
import signal
import socket
import stat
import subprocess

import pytest
import trials
from harness import BINARY


def uopd(*arguments, env=None):
    return subprocess.run([BINARY, *arguments], env=env, capture_output=True, text=True, timeout=30)


def serve(path, *flags):
    return uopd("serve", "--device", "cpu", "--socket", str(path), *flags)


def test_help_lists_public_commands_and_limits():
    listing = uopd("--help").stdout
    assert "serve" in listing and "status" in listing and "\n  compile" not in listing
    assert "run_seconds" in uopd("serve", "--help").stdout
    assert uopd("--version").stdout.startswith("uopd 0.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: uopd"),
        (["sreve"], 'no command "sreve"'),
        (["bad\nname"], '"bad?name"'),
        (["serve", "--devices=2"], "no option --devices"),
        (["serve", "-q"], "no option -q"),
        (["serve", "--tier"], "--tier needs a value"),
        (["serve", "--tier", "fast"], "choose auto, interpret or compile"),
        (["serve", "cpu"], 'did not expect "cpu"'),
        (["serve", "--workgroups", "-1"], '--workgroups: "-1" is not a whole number'),
        (["serve", "--idle-exit", "5m"], '--idle-exit: "5m" is not a whole number'),
        (["serve", "--limit", "memory"], "NAME=VALUE"),
        (["serve", "--limit", "mem=1"], 'no limit "mem"'),
        (["serve", "--limit", "memory=8 GB"], "such as 4096, 512M or 8G"),
        (["serve", "--limit", "memory=99999999T"], "too large"),
        (["serve", "--limit", "priority=0"], "between 1 and 16"),
        (["serve", "--limits-file", "/nonexistent/limits.json"], "/nonexistent/limits.json"),
        (["status", "--yaml"], "uopd status --help"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(folder, arguments, message):
    done = uopd(*arguments, env={**os.environ, "UOPD_SOCKET": str(folder / "socket")})
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"default": {,}}', "limits.json:2"),
        ("[]", 'expected {"default"'),
        ('{"memory": "8G"}', 'expected {"default"'),
        ('{"users": []}', 'expected {"default"'),
        ('{"default": 3}', "default: expected an object"),
        ('{"default": {"queued": 1.5}}', 'default: queued: "1.5" is not a whole number'),
        ('{"users": {"no such user": {}}}', 'user "no such user": there is no such user'),
        ('{"users": {"root": {"priority": 17}}}', 'user "root": priority: 17 is not between'),
        ('{"users": {"root": {}, "0": {}}}', "listed twice"),
    ],
)
def test_a_mistake_in_the_limits_file_is_located(folder, text, message):
    (folder / "limits.json").write_text(text)
    done = serve(folder / "socket", "--limits-file", folder / "limits.json")
    assert done.returncode == 2 and message in done.stderr


def test_a_failed_start_is_not_retried_and_leaves_nothing(folder):
    done = uopd("serve", "--device", "abacus", "--socket", folder / "socket")
    assert done.returncode == 1 and "abacus" in done.stderr
    assert done.stderr.count("error") == 1 and not list(folder.glob("socket*"))


def test_a_socket_path_that_cannot_be_used_is_explained(folder):
    assert "at most 107 bytes" in serve(folder / ("x" * 120)).stderr
    assert "No such file or directory" in serve(folder / "missing" / "socket").stderr


def test_a_file_that_is_not_a_socket_is_left_alone(folder):
    (folder / "notes").write_text("precious")
    assert "is not a socket" in serve(folder / "notes").stderr
    assert (folder / "notes").read_text() == "precious"


def test_a_live_socket_is_never_replaced(daemon, folder):
    assert "already listening" in serve(daemon.socket).stderr
    trials.check_arithmetic(daemon.session())
    with socket.socket(socket.AF_UNIX) as foreign:
        foreign.bind(str(folder / "socket"))
        foreign.listen()
        assert "already listening" in serve(folder / "socket").stderr


def test_of_many_daemons_on_one_stale_socket_exactly_one_serves(folder, spawn):
    path = folder / "socket"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    command = [BINARY, "serve", "--device", "cpu", "--socket", path]
    rivals = [spawn(command, stderr=subprocess.DEVNULL) for _ in range(8)]
    assert trials.eventually(lambda: [rival.poll() for rival in rivals].count(1) == 7)
    assert trials.eventually(lambda: uopd("status", "--socket", path).returncode == 0)


def test_the_socket_is_private_unless_a_group_is_named(start_daemon):
    assert stat.S_IMODE(os.stat(start_daemon().socket).st_mode) == 0o600
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getegid())
    shared = os.stat(start_daemon("cpu", "auto", "--group", group.gr_name).socket)
    assert (stat.S_IMODE(shared.st_mode), shared.st_gid) == (0o660, group.gr_gid)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_it_cleanly(daemon, number):
    daemon.status()
    daemon.process.send_signal(number)
    assert daemon.process.wait(10) == 0
    assert not list(daemon.folder.glob("socket*"))


def test_a_hundred_starts_in_a_row_are_clean(folder, spawn):
    path = str(folder / "socket")
    for _ in range(100):
        command = [BINARY, "serve", "--device", "cpu", "--socket", path]
        daemon = spawn(command, stderr=subprocess.PIPE, text=True)
        assert "listening on" in daemon.stderr.readline()
        with trials.RawClient(path) as client:
            assert client.greet()[0] == trials.DONE
        daemon.terminate()
        log = daemon.communicate(timeout=20)[1]
        assert daemon.returncode == 0 and "error" not in log and "warning" not in log


def test_status_lists_each_client_with_its_memory(daemon):
    with daemon.session() as session:
        session.buffer_create(3 << 20)
        trials.check_arithmetic(session)
        status = json.loads(uopd("status", "--json", env=daemon.env).stdout)
        text = uopd("status", env=daemon.env).stdout
    assert {"device", "clients", "bytes_in_use", "launches", "compiles"} <= status.keys()
    assert status["items"].keys() == {"interpreted", "compiled", "native"}
    (ours,) = (entry for entry in status["sessions"] if entry["pid"] == os.getpid())
    assert ours["bytes_in_use"] >= 3 << 20 and ours["device_seconds"] > 0
    (row,) = (line for line in text.splitlines() if line.split()[:1] == [str(os.getpid())])
    assert "3.0 MiB" in row and status["device"] in text


def test_watch_follows_changes(daemon, spawn):
    command = [BINARY, "status", "--watch", "--json"]
    lines = spawn(command, env=daemon.env, stdout=subprocess.PIPE).stdout
    assert json.loads(lines.readline())["bytes_in_use"] == 0
    with daemon.session() as session:
        session.buffer_create(4096)
        assert any(json.loads(lines.readline())["bytes_in_use"] for _ in range(5))


def test_status_never_starts_a_daemon(folder):
    done = uopd("status")
    assert done.returncode == 1 and "no daemon is running" in done.stderr
    assert not list(folder.rglob("*.sock"))
