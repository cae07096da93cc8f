"""`make install`, the units that it installs, and the wheel."""

import os
import re
import shutil
import socket
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import trials
from harness import BINARY, ROOT

from uopd.library import Session

CLIENT = """
    #include <stdio.h>
    #include <uopd.h>
    int main(void) {
        uopd_session *session;
        if (uopd_connect(NULL, &session) != UOPD_OK) return puts(uopd_error());
        puts(uopd_device(session)->driver);
        uopd_disconnect(session);
    }
"""


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def make(*arguments):
    """Runs make on the build under test, as it is."""
    build = os.path.relpath(BINARY.parent, ROOT)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return run("make", "-C", ROOT, f"BUILD={build}", "--old-file=all", *arguments, env=environment)


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


@pytest.fixture
def prefix(folder):
    """An installation, staged under DESTDIR and then moved into place as a package's would be."""
    prefix = folder / "usr"
    make("install", f"PREFIX={prefix}", f"DESTDIR={folder}/stage")
    assert not prefix.exists()
    Path(f"{folder}/stage{prefix}").rename(prefix)
    return prefix


@pytest.fixture
def outsider(monkeypatch):
    """The environment of a user who knows nothing of the checkout."""
    for variable in ("UOPD_BINARY", "UOPD_LIBRARY", "PYTHONPATH", "MAKEFLAGS", "MAKELEVEL"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("UOPD_IDLE_EXIT", "1")


def test_uninstall_removes_every_file(prefix):
    assert run(prefix / "bin" / "uopd", "--version").startswith("uopd")
    make("uninstall", f"PREFIX={prefix}")
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


@needs("pkg-config")
@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_c_program_builds_with_pkg_config_and_starts_the_daemon(prefix, folder, outsider, static):
    query = ["pkg-config", f"--with-path={prefix}/lib/pkgconfig", "--cflags", "--libs", "uopd"]
    flags = run(*query, *["--static"] * static).split()
    if static:
        flags[flags.index("-luopd")] = "-l:libuopd.a"
    run("cc", "-Wall", "-Werror", "-xc", "-", *flags, "-o", folder / "client", input=CLIENT)
    found_by = (
        {"PATH": f"{prefix}/bin:{os.defpath}"} if static else {"LD_LIBRARY_PATH": f"{prefix}/lib"}
    )
    assert run(folder / "client", env={**os.environ, **found_by}) == "cpu\n"
    assert trials.eventually(lambda: not list(folder.glob("uopd/*.sock")))


@needs("man")
@needs("groff")  # a minimised Ubuntu has no groff, and a man that only says so
def test_the_man_page_renders_and_has_every_command_and_option(prefix):
    environment = {**os.environ, "MANWIDTH": "200", "LC_ALL": "C"}
    page = run("man", "--warnings", "-l", prefix / "share/man/man1/uopd.1", env=environment)
    assert "warning" not in page
    for command in re.findall(r"^  (\w+)", run(BINARY, "--help"), re.MULTILINE):
        assert f"uopd {command}" in page
        for option in re.findall(r"--[a-z-]+", run(BINARY, command, "--help")):
            assert option in page


@needs("systemd-analyze")
@pytest.mark.parametrize(
    ("flags", "place", "name"),
    [
        ([], "lib/systemd/system", "uopd"),
        ([], "lib/systemd/system", "uopd@cuda"),
        (["--user"], "share/systemd/user", "uopd"),
    ],
)
def test_the_units_pass_verification(prefix, flags, place, name):
    environment = {**os.environ, "SYSTEMD_UNIT_PATH": f"{prefix / place}:"}
    units = [f"{name}.service", f"{name}.socket"]
    assert "uopd" not in run(
        "systemd-analyze", *flags, "verify", "--man=no", *units, env=environment
    )


@needs("systemd-analyze")
def test_the_system_unit_has_an_exposure_of_at_most_two(prefix):
    unit = prefix / "lib/systemd/system/uopd.service"
    report = run("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"exposure level .*: ([\d.]+)", report)[1]) <= 2.0


def settings_of(unit, name):
    return re.findall(rf"^{name}=(\S+)", unit.read_text(), re.MULTILINE)


@pytest.mark.parametrize("place", ["lib/systemd/system", "share/systemd/user"])
def test_a_daemon_that_cannot_start_reaches_the_limit_on_starts(prefix, place):
    """Even if each try takes a quarter of a minute to fail."""
    names = "StartLimitIntervalSec", "StartLimitBurst", "RestartSec"
    interval, burst, pause = (
        int(*settings_of(prefix / place / "uopd.service", name)) for name in names
    )
    assert 0 < burst * (15 + pause) < interval


@pytest.mark.parametrize(
    "device",
    ["char-17000000.gpu", "char-17000000.ga10b", "char-nvhost", "/dev/nvmap", "/dev/dxg"],
)
def test_the_system_unit_allows_the_devices_of_a_jetson_and_of_wsl(prefix, device):
    allowed = settings_of(prefix / "lib/systemd/system/uopd.service", "DeviceAllow")
    assert any(fnmatchcase(device, pattern) for pattern in allowed)


@needs("systemd-socket-activate")
def test_an_activated_daemon_serves_notifies_and_leaves_the_socket(folder, spawn):
    path = folder / "activated.sock"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(20)
        variables = ["XDG_CACHE_HOME", f"NOTIFY_SOCKET={folder}/notify", "WATCHDOG_USEC=60000000"]
        activate = ["systemd-socket-activate", "-l", path, *(f"-E{each}" for each in variables)]
        daemon = spawn([*activate, BINARY, "serve", "--device", "cpu"], stderr=subprocess.PIPE)
        assert b"Listening" in daemon.stderr.readline()
        with Session(path) as session:
            trials.check_arithmetic(session)
        assert [manager.recv(64), manager.recv(64)] == [b"READY=1", b"WATCHDOG=1"]
        daemon.terminate()
        assert daemon.wait(10) == 0
        while (state := manager.recv(64)) == b"WATCHDOG=1":
            pass
    assert state == b"STOPPING=1" and path.exists()


def test_lines_for_the_journal_carry_their_priority(folder):
    with open(folder / "journal", "w") as journal:
        status = os.fstat(journal.fileno())
        environment = {**os.environ, "JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        command = [BINARY, "serve", "--device", "abacus"]
        subprocess.run(command, env=environment, stderr=journal)
    assert re.fullmatch(r"<6>listening on .*\n<3>.*abacus.*\n", (folder / "journal").read_text())
    inherited = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert inherited.stderr.startswith("uopd: listening")


@pytest.mark.parametrize("archive", ["libuv_a.a", "libuv.a", None], ids=["1.44", "1.45", "conda"])
def test_the_wheel_links_whichever_libuv_the_system_has(folder, monkeypatch, archive):
    (libraries := folder / "lib").mkdir()
    for name in filter(None, ["libuv.so", archive]):
        (libraries / name).touch()
    monkeypatch.setenv("LIBRARY_PATH", str(libraries))
    link = make("--dry-run", f"BUILD={folder}", "STATIC=1", f"{folder}/uopd").splitlines()[-2]
    (used,) = re.findall(r"\S*libuv\S*|-luv", link)
    assert Path(used).samefile(libraries / archive) if archive else used == "-luv"


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_after_pip_install_a_script_needs_no_other_step(folder, outsider, source):
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
        (package,) = folder.glob("uopd-*-py3-none-linux_*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("this copy is not a git repository")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)

    script = "from tinygrad import Tensor; t = Tensor([1, 2]) * 3; print(t.device, t.tolist())"
    (folder / "script.py").write_text(script)
    environment = {**os.environ, "DEV": "UOPD", "PATH": os.defpath}
    assert run(python, "script.py", cwd=folder, env=environment) == "UOPD [3, 6]\n"
    assert not re.search("libuv|jansson", run("ldd", python.with_name("uopd")))
    assert trials.eventually(lambda: not list(folder.glob("uopd/*.sock")))
