"""Whose a resident model is, and the folder of those that load at the start."""

import contextlib
import grp
import os
import signal

import pytest
from frozen import models
from trials import eventually

import uopd

X = [[1, 2, 3, 4]]
OWNER, STRANGER = 65533, 65534


@contextlib.contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_others_attach_only_if_it_is_shared_and_never_replace_or_unload_it(start_daemon, folder):
    if os.geteuid():
        pytest.skip("only root can connect as other users")
    daemon = start_daemon("cpu", "interpret", f"--group={grp.getgrgid(os.getegid()).gr_name}")
    path, socket = models.rows(folder / "m.json", 2), daemon.socket
    uopd.publish("warm", path, socket=socket)  # others may not read the library's files
    daemon.folder.chmod(0o755), folder.chmod(0o755)
    with as_user(OWNER):
        uopd.publish("private", path, socket=socket)
        uopd.publish("shared", path, share=True, socket=socket)
    with as_user(STRANGER):
        assert uopd.attach("shared", socket)(x=X)[0, 0] == 2
        assert [model["name"] for model in daemon.status()["models"]] == ["shared"]
        with pytest.raises(uopd.UopdError, match=f"user {OWNER}, who has not shared it"):
            uopd.attach("private", socket)
        with pytest.raises(uopd.UopdError, match="alone may replace it"):
            uopd.publish("shared", path, socket=socket)
        with pytest.raises(uopd.UopdError, match="alone may unload it"):
            uopd.unload("shared", socket)
    with as_user(OWNER):
        mine = uopd.attach("shared", socket)
        uopd.unload("shared", socket)
    other = models.rows(folder / "other.json", 5)
    with as_user(STRANGER):
        uopd.publish("shared", other, share=True, socket=socket)
    assert mine(x=X)[0, 0] == 2, "it moved on to another user's model"


def test_a_folders_models_load_at_the_start_and_again_after_a_crash(start_daemon, folder):
    models.rows(folder / "double.json", 2)
    (folder / "broken.json").write_text("{")
    daemon = start_daemon("cpu", "interpret", f"--models={folder}", "--idle-exit=1")
    assert eventually(lambda: "loaded model double" in daemon.log())
    assert "cannot load model broken" in daemon.log()
    os.kill(daemon.status()["pid"], signal.SIGKILL)
    assert eventually(lambda: daemon.log().count("loaded model double") == 2)
    assert uopd.attach("double", daemon.socket)(x=X)[0, 3] == 8
