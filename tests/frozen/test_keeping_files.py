"""No command loses a file, and each says at once what is wrong."""

import json
import os
import resource
import subprocess
import time

import numpy as np
import pytest
from frozen import models
from frozen.batches import command, identity, write_batch
from harness import BINARY

import uopd

X = [[1, 2, 3, 4]]


@pytest.fixture
def pair(tmp_path):
    """A model with two outputs, and the flag that gives it its input."""
    np.save(tmp_path / "x.npy", np.arange(4096, dtype=np.float32))
    ports = [{"name": "a=b", "dtype": "f32", "shape": [1]}, {"name": "c", "shape": [4096]}]
    path = write_batch(
        tmp_path / "pair.json",
        inputs=[{"name": "x", "dtype": "f32", "shape": [4096]}],
        outputs=[{"dtype": "f32", **port} for port in ports],
        calls=[{"copy": ["x", 4, 4], "to": "a=b"}, {"copy": "x", "to": "c"}],
    )
    return path, f"--in=x={tmp_path}/x.npy"


def test_outputs_that_do_not_fit_on_the_disk_leave_the_earlier_files(cpu, tmp_path, pair):
    for name in "ac":
        (tmp_path / name).write_text("earlier")
    done = subprocess.run(
        [BINARY, "submit", *pair, f"--out=a=b={tmp_path}/a", f"--out=c={tmp_path}/c"],
        env={**cpu.env, "UOPD_SHARE": "0"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
    )
    assert done.returncode == 3 and b"cannot write it" in done.stderr
    assert [(tmp_path / name).read_text() for name in "ac"] == ["earlier"] * 2
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "pair.json", "x.npy"]


def test_an_output_is_written_through_a_link_and_its_name_may_have_an_equals_sign(
    cpu, tmp_path, pair
):
    (tmp_path / "real.npy").touch()
    (tmp_path / "link.npy").symlink_to("real.npy")
    command(cpu, "submit", *pair, f"--out=a=b={tmp_path}/link.npy", "--out=c=/dev/null")
    assert np.load(tmp_path / "real.npy").tolist() == [1]


def test_a_bad_place_for_an_output_is_refused_without_a_daemon(tmp_path, pair):
    def refusal(*words):
        return command(None, "submit", *words, code=3).stderr

    twice = f"--out=a=b={tmp_path}/y.npy", f"--out=c={tmp_path}/../{tmp_path.name}/y.npy"
    assert b"another output's" in refusal(*pair, *twice)
    assert b"is the model;" in refusal(*pair, f"--out=c={pair[0]}")
    assert b"No such file" in refusal(*pair, f"--out=c={tmp_path}/missing/y.npy")
    assert b"No such file" in refusal(*pair, f"--save={tmp_path}/missing/m.json")
    np.save(tmp_path / "x.npy", np.array(X, np.int32))
    weights = models.running_sum(tmp_path / "m.json", 1).with_suffix(".safetensors")
    assert b"the model's weights" in refusal(tmp_path / "m.json", pair[1], f"--out=out={weights}")


def test_saving_leaves_a_strangers_weights_and_refuses_a_name_that_would_not_load(cpu, tmp_path):
    model = uopd.load(models.running_sum(tmp_path / "m.json", 2), cpu.socket)
    (tmp_path / "model.safetensors").write_text("mine")
    model.save(tmp_path / "model.json")
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    assert uopd.load(tmp_path / "model.json", cpu.socket)(x=X)[0, 0] == 2
    with pytest.raises(uopd.UopdError, match="printable"):
        model.save(tmp_path / "two\nlines.json")


def test_a_save_that_is_killed_leaves_no_file(cpu, tmp_path):
    path = models.rows(tmp_path / "m.json", 2, ballast=1 << 16)
    script = """
        import resource, signal, sys, uopd
        model = uopd.load(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        model.save(sys.argv[1] + ".copy.json")"""
    assert cpu.run(script, str(path), check=False).returncode < 0
    assert sorted(os.listdir(tmp_path)) == ["m.json", "m.safetensors"]


def test_both_files_may_be_links_into_a_folder_of_blobs_but_not_elsewhere(cpu, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    path = models.running_sum(blobs / "m.json", 2)
    for number, file in enumerate((path, path.with_suffix(".safetensors"))):
        (snapshot / file.name).symlink_to(file.rename(blobs / f"blob{number}"))
    assert uopd.load(snapshot / "m.json", cpu.socket)(x=X)[0, 0] == 2
    (snapshot / "m.safetensors").unlink()
    (snapshot / "m.safetensors").symlink_to((blobs / "blob1").rename(tmp_path / "outside"))
    with pytest.raises(uopd.UopdError, match="link"):
        uopd.load(snapshot / "m.json", cpu.socket)


@pytest.mark.parametrize("verb", ["inspect", "submit"])
def test_a_file_over_the_limit_is_refused_unread_and_alike_by_both_commands(tmp_path, verb):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(64 << 30)
    start = time.monotonic()
    assert b"limit" in command(None, verb, tmp_path / "huge.json", code=3).stderr
    assert time.monotonic() - start < 1


@pytest.mark.parametrize(("dtype", "text", "value"), [("i32", "0", 0), ("f16", "-1.5", -1.5)])
def test_a_number_may_stand_for_an_array_of_one_element(cpu, tmp_path, dtype, text, value):
    done = command(cpu, "submit", identity(tmp_path, dtype, (1,)), f"--in=x={text}", "--json")
    assert json.loads(done.stdout) == {"outputs": {"out": [value]}}


def test_characters_that_steer_a_terminal_never_reach_it(cpu, tmp_path):
    name = "a\u009b\u202eb"
    outputs = [{"name": name, "dtype": "i32", "shape": []}]
    path = write_batch(tmp_path / "m.json", outputs=outputs, calls=[])
    runs = [("inspect",), ("submit",), ("submit", "--json")]
    printed = [command(cpu, *words, path).stdout.decode() for words in runs]
    printed.append(command(cpu, "submit", path, "--out=z=z", code=3).stderr.decode())
    assert not {"\u009b", "\u202e"} & set("".join(printed))
    assert list(json.loads(printed[2])["outputs"]) == [name]


@pytest.mark.harmful
def test_a_daemon_that_dies_under_many_repeats_is_told_at_once(daemon, tmp_path):
    path = write_batch(tmp_path / "m.json", calls=[])
    words = [BINARY, "submit", path, "--repeat=100000000"]
    with subprocess.Popen(words, env=daemon.env, stderr=subprocess.DEVNULL) as process:
        while not daemon.status()["clients"]:
            time.sleep(0.01)
        daemon.kill()
        assert process.wait(2) == 4
