"""Whose a resident model is, and the folder of those that load at the start."""

import grp
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from frozen import models
from harness import BINARY
from trials import as_user, eventually

import uopd

X = [[1, 2, 3, 4]]
OWNER, STRANGER = 65533, 65534


@pytest.fixture
def socket(start_daemon, folder):
    """That of a daemon which other users may reach, with models of each factor in `folder`."""
    if os.geteuid():
        pytest.skip("only root can connect as other users")
    daemon = start_daemon("cpu", "interpret", f"--group={grp.getgrgid(os.getegid()).gr_name}")
    paths = [models.rows(folder / f"{factor}.json", factor) for factor in (2, 3, 5)]
    uopd.publish("warm", paths[0], socket=daemon.socket)  # others may not read the library's files
    uopd.attach("warm", daemon.socket)(x=X)
    daemon.folder.chmod(0o755), folder.chmod(0o755)
    return daemon.socket


def factor_of(name, socket):
    return uopd.attach(name, socket)(x=X)[0, 0]


def test_a_fork_is_for_the_same_user_only(socket, folder):
    uopd.publish("open", folder / "3.json", share=True, socket=socket)
    model = uopd.attach("open", socket)
    with as_user(STRANGER), pytest.raises(uopd.UopdError, match="must be one user's"):
        model.fork()
    assert model.fork()(x=X)[0, 0] == 3


def test_others_attach_only_if_it_is_shared_and_never_replace_or_unload_it(socket, folder):
    with as_user(OWNER):
        uopd.publish("private", folder / "2.json", socket=socket)
        uopd.publish("shared", folder / "2.json", share=True, socket=socket)
    with as_user(STRANGER):
        assert factor_of(f"{OWNER}/shared", socket) == 2
        assert [model["name"] for model in uopd.Session(socket).status()["models"]] == ["shared"]
        with pytest.raises(uopd.UopdError, match=f"user {OWNER}, who has not shared it"):
            uopd.attach(f"{OWNER}/private", socket)
        with pytest.raises(uopd.UopdError, match="alone may replace it"):
            uopd.publish(f"{OWNER}/shared", folder / "3.json", socket=socket)
        with pytest.raises(uopd.UopdError, match="alone may unload it"):
            uopd.unload(f"{OWNER}/shared", socket)


def test_names_are_each_users_own(socket, folder):
    with as_user(OWNER):
        uopd.publish("model", folder / "2.json", socket=socket)
    with as_user(STRANGER):
        uopd.publish("model", folder / "3.json", share=True, socket=socket)
        assert factor_of("model", socket) == 3
    with as_user(OWNER):
        mine = uopd.attach("model", socket)
        uopd.unload("model", socket)
        assert mine(x=X)[0, 0] == 2
        with pytest.raises(uopd.UopdError, match=f'is "{STRANGER}/model"'):
            uopd.attach("model", socket)


def test_what_root_shares_is_taken_unless_the_user_has_that_name(socket, folder):
    uopd.publish("model", folder / "5.json", share=True, socket=socket)
    with as_user(OWNER):
        assert factor_of("model", socket) == 5
        uopd.publish("model", folder / "2.json", socket=socket)
        assert (factor_of("model", socket), factor_of("root/model", socket)) == (2, 5)
    command = [BINARY, "status", "--prometheus", "--socket", socket]
    metrics = subprocess.check_output(command, text=True)
    assert 'runs_total{model="model"} 2' in metrics
    assert f'runs_total{{model="{OWNER}/model"}} 1' in metrics


def test_a_users_clients_move_when_root_replaces_their_model(socket, folder):
    with as_user(OWNER):
        uopd.publish("model", folder / "2.json", socket=socket)
        mine = uopd.attach("model", socket)
    with pytest.warns(UserWarning, match=f'cannot move .* load "{OWNER}/model"'):
        uopd.publish("model", folder / "3.json", socket=socket)
    uopd.publish(f"{OWNER}/model", folder / "5.json", socket=socket)
    assert mine(x=X)[0, 0] == 5


def test_clients_move_when_root_replaces_a_model_of_the_daemons_user(spawn, folder):
    if os.geteuid():
        pytest.skip("only root can start a daemon as another user")
    (served := folder / "models").mkdir()
    models.rows(served / "model.json", 2)
    os.chown(folder, OWNER, -1)
    words = "serve", "--tier=interpret", f"--models={served}", f"--socket={folder}/socket"
    spawn([shutil.copy(BINARY, folder), *words], user=OWNER)
    socket = folder / "socket"
    assert eventually(lambda: socket.exists() and uopd.Session(socket).status()["models"])
    model = uopd.attach("model", socket)
    uopd.publish("model", models.rows(folder / "new.json", 5), socket=socket)
    assert model(x=X)[0, 0] == 5


def test_attach_waits_for_the_models_of_the_start(start_daemon, folder):
    os.mkfifo(folder / "a.json")  # which holds the loader up until it is written to
    models.rows(folder / "b.json", 2)
    daemon = start_daemon("cpu", "interpret", f"--models={folder}")
    with ThreadPoolExecutor() as pool, open(folder / "a.json", "w") as first:
        early, absent = (pool.submit(factor_of, name, daemon.socket) for name in ("b", "absent"))
        eventually(lambda: early.done() or daemon.status()["clients"] >= 3)
        first.close()
        assert early.result() == 2
        with pytest.raises(uopd.UopdError, match="no model is loaded"):
            absent.result()


def test_a_folders_model_may_be_named_in_capitals(start_daemon, folder):
    models.rows(folder / "UPPER.JSON", 2)
    daemon = start_daemon("cpu", "interpret", f"--models={folder}")
    assert eventually(lambda: "loaded model UPPER" in daemon.log(), 5)
    assert factor_of("UPPER", daemon.socket) == 2


def test_a_folders_models_load_at_the_start_and_again_after_a_crash(start_daemon, folder):
    models.rows(folder / "double.json", 2)
    (folder / "broken.json").write_text("{")
    daemon = start_daemon("cpu", "interpret", f"--models={folder}", "--idle-exit=1")
    assert eventually(lambda: "loaded model double" in daemon.log())
    assert "cannot load model broken" in daemon.log()
    os.kill(daemon.status()["pid"], signal.SIGKILL)
    assert eventually(lambda: daemon.log().count("loaded model double") == 2)
    assert uopd.attach("double", daemon.socket)(x=X)[0, 3] == 8
