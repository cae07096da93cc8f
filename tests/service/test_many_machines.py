"""Daemons behind ssh and behind Ray. `make test-slow` provides both, and runs these."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import trials
from frozen import models
from harness import ROOT

import uopd

pytestmark = pytest.mark.slow


def listens(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0


@pytest.fixture
def forward(folder, spawn):
    """Starts an sshd of our own on loopback. forward(path) returns `ssh -L`, and its local end."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd.conf").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\n"
    )
    user = pwd.getpwuid(os.geteuid())
    command = [shutil.copy(shutil.which("sshd"), folder), "-D", "-e", "-f", folder / "sshd.conf"]
    if user.pw_uid == 0:
        # As root, sshd would want an account and a directory on the system. So it runs as a user
        # who exists only in its own view of /etc/passwd.
        user = pwd.struct_passwd(("tester", "*", 54321, 54321, "", str(folder), "/bin/false"))
        (folder / "passwd").write_text(":".join(map(str, user)) + "\n")
        become = f'mount --bind passwd /etc/passwd && exec setpriv --reuid={user.pw_uid} "$@"'
        command = ["unshare", "--mount", "sh", "-c", become, "sh", *command]
    for path in (folder, folder / "host"):
        os.chown(path, user.pw_uid, -1)
    spawn(command, cwd=folder)
    assert trials.eventually(lambda: listens(socket.AF_INET, ("127.0.0.1", port)))

    def start(remote):
        for path in (remote, Path(remote).parent):
            os.chown(path, user.pw_uid, -1)
        local = str(folder / "forwarded.sock")
        options = ["BatchMode=yes", "IdentityAgent=none", f"UserKnownHostsFile={folder}/known"]
        flags = ["-F", "none", "-i", folder / "user", *(f"-o{option}" for option in options)]
        target = f"ssh://{user.pw_name}@127.0.0.1:{port}"
        ssh = spawn(["ssh", *flags, "-N", "-L", f"{local}:{remote}", target])
        assert trials.eventually(lambda: listens(socket.AF_UNIX, local))
        return ssh, local

    return start


def run_model(devices):
    """A jitted two-layer network, whose hidden units are split between `devices`."""
    from tinygrad import Tensor, TinyJit

    chance = np.random.default_rng(0)
    first, second, *inputs = (
        Tensor(chance.standard_normal(shape, dtype=np.float32)).realize()
        for shape in [(64, 2048), (2048, 16)] + [(8, 64)] * 4
    )
    if devices:
        first, second = first.shard(devices, 1).realize(), second.shard(devices, 0).realize()
        inputs = [x.shard(devices).realize() for x in inputs]
    step = TinyJit(lambda x: ((x @ first).relu() @ second).realize())
    return np.stack([step(x).numpy() for x in inputs])


def test_a_model_sharded_across_ssh_gives_the_unsharded_result(start_daemon, forward):
    near, far = start_daemon(), start_daemon()
    _, forwarded = forward(far.socket)
    both = {"UOPD_SOCKET": f"{near.socket},{forwarded}"}
    sharded = near.call(run_model, ("UOPD:0", "UOPD:1"), env=both)
    assert sum(far.status()["items"].values()) > 0
    np.testing.assert_allclose(sharded, near.call(run_model, ()), rtol=1e-4, atol=1e-2)


def test_a_cut_link_is_an_error_here_and_frees_the_memory_there(daemon, forward):
    ssh, forwarded = forward(daemon.socket)
    with uopd.Session(forwarded) as session:
        trials.check_arithmetic(session, count=1 << 18)
        trials.start_endless(session)
        threading.Timer(0.2, ssh.kill).start()
        with pytest.raises(uopd.UopdError) as caught:
            session.synchronize()
    assert caught.value.status == uopd.Status.DISCONNECTED
    assert trials.eventually(lambda: daemon.status()["bytes_in_use"] == 0)


def save_model(path):
    from tinygrad import Tensor

    weights = Tensor([2.0, 3.0, 4.0]).realize()
    uopd.freeze(lambda x: x * weights + 1, x=Tensor([0.0, 0.0, 0.0])).save(path)


@pytest.fixture
def model(daemon, folder):
    daemon.call(save_model, str(folder / "model.json"))
    return folder / "model.json"


@pytest.fixture
def run_offline(folder):
    """Runs Python with only loopback, since Ray likes to probe for clouds and report usage."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = {
        **os.environ,
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    if subprocess.run([*isolate, "sh", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")

    def run(*arguments):
        command = [*isolate, "sh", sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=110)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def lose_daemons_one_by_one(model, first, second, first_pid, second_pid):
    from uopd.cluster import Cluster

    def check(count):
        inputs = [np.full(3, number, np.float32) for number in range(count)]
        results = cluster.map({"x": x} for x in inputs)
        np.testing.assert_array_equal(results, [x * [2, 3, 4] + 1 for x in inputs])

    def served(path):
        return sum(uopd.Session(path).status()["items"].values())

    cluster = Cluster(model, [first, f"127.0.0.1:{second}"])
    check(40)
    assert served(first) > 0 and served(second) > 0
    with pytest.raises(Exception, match='"y"'):
        cluster(y=np.zeros(3, np.float32))

    # A server that crashes is replaced, and takes requests again.
    os.kill(uopd.Session(first).status()["pid"], signal.SIGKILL)
    check(40)
    assert served(first) > 0

    killer = threading.Timer(0.05, os.kill, (int(first_pid), signal.SIGKILL))
    killer.start()
    check(500)
    killer.join()
    check(10)
    os.kill(int(second_pid), signal.SIGKILL)
    assert trials.eventually(lambda: not listens(socket.AF_UNIX, second))
    with pytest.raises(uopd.UopdError, match="no daemon has the model"):
        check(1)


def test_ray_serves_from_two_daemons_and_goes_on_when_one_is_killed(
    start_daemon, model, run_offline
):
    first, second = start_daemon(), start_daemon()
    source = (
        f"import sys, {Path(__file__).stem} as test; test.lose_daemons_one_by_one(*sys.argv[1:])"
    )
    try:
        run_offline(
            "-c", source, model, first.socket, second.socket, first.process.pid, second.process.pid
        )
    finally:
        first.kill()
        second.kill()


def refuse_a_running_sum(path, socket):
    from uopd.cluster import Cluster

    with pytest.raises(uopd.UopdError, match="keeps state between calls"):
        Cluster(path, [socket], replicas=2)


def test_a_cluster_refuses_a_model_that_keeps_state(daemon, folder, run_offline):
    source = f"import sys, {Path(__file__).stem} as test; test.refuse_a_running_sum(*sys.argv[1:])"
    run_offline("-c", source, models.running_sum(folder / "sum.json", 1), daemon.socket)


def test_the_ray_example_runs(daemon, folder, model, run_offline):
    np.save(folder / "x.npy", np.ones(3, np.float32))
    example = ROOT / "scripts" / "examples" / "serve_with_ray.py"
    assert "[3. 4. 5.]" in run_offline(example, model, "--daemon", daemon.socket, folder / "x.npy")
