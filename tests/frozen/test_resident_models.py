"""Models that stay in the daemon under a name."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frozen import models
from frozen.batches import VERSION1, command
from trials import eventually

import uopd
from uopd.resident import load_shared

X = np.array([[1, 2, 3, 4]], np.int32)
MEBIBYTE_OF_WORDS = 1 << 18


def load(daemon, name, path, *flags):
    command(daemon, "load", name, path, *flags)
    return uopd.attach(name, daemon.socket)


def listed(daemon):
    return json.loads(command(daemon, "models", "--json").stdout)


def test_a_model_outlives_its_loader_and_its_files(daemon, tmp_path):
    path = models.rows(tmp_path / "m.json", 3)
    command(daemon, "load", "triple", path)
    for file in tmp_path.iterdir():
        file.unlink()
    model = uopd.attach("triple", daemon.socket)
    assert model(x=X).tolist() == (3 * X).tolist()
    assert model["rows2"](x=np.vstack([X, X + 1])).tolist() == [[3, 6, 9, 12], [6, 9, 12, 15]]
    np.save(tmp_path / "x.npy", X)
    printed = command(daemon, "submit", "--model=triple", "--json", f"--in=x={tmp_path}/x.npy")
    assert json.loads(printed.stdout) == {"outputs": {"out": [[3, 6, 9, 12]]}}
    assert eventually(lambda: listed(daemon)[0]["clients"] == 1)
    assert {"name": "triple", "entries": 3, "runs": 3}.items() <= listed(daemon)[0].items()
    assert re.search(rb"triple +\S+ +no +3 ", command(daemon, "models").stdout)
    metrics = command(daemon, "status", "--prometheus").stdout.decode()
    assert (
        '# TYPE uopd_model_runs_total counter\nuopd_model_runs_total{model="triple"} 3\n' in metrics
    )


@pytest.mark.filterwarnings("ignore:.*made for")
def test_a_version_1_file_can_be_resident(daemon):
    model, private = load(daemon, "old", VERSION1), uopd.load(VERSION1, daemon.socket)
    for n in range(3):
        np.testing.assert_equal(model(x=[5, 6], n=n), private(x=[5, 6], n=n))
    options = {"inputs": {"x": [0, 0], "n": 0}, "feed": {"x": "y"}, "advance": {"n": 2}}
    np.testing.assert_equal(list(model.loop(4, **options)), list(private.loop(4, **options)))


def test_clients_share_the_weights_and_have_state_of_their_own(daemon, tmp_path):
    first = load(daemon, "sums", models.running_sum(tmp_path / "m.json", 2))
    second = uopd.attach("sums", daemon.socket)
    assert [first(x=X)[0, 0] for _ in range(3)] == [2, 4, 6]
    assert second(x=X)[0, 0] == 2
    second.state["total"] = [100, 0, 0, 0]
    assert (first(x=X)[0, 0], second(x=X)[0, 0]) == (8, 102)
    with pytest.raises(uopd.UopdError, match="among the weights that all clients share"):
        first.state["factor"] = [5]
    first.reset()
    assert (first(x=X)[0, 0], first.state["factor"][0]) == (2, 2)
    with pytest.raises(uopd.UopdError, match="no programs to save"):
        second.save(tmp_path / "copy.json")
    second.save(tmp_path / "m.safetensors")
    assert uopd.load(tmp_path / "m.json", daemon.socket)(x=X)[0, 0] == 104


def test_quotas_count_it_once_and_a_full_device_evicts_nothing(start_daemon, tmp_path):
    daemon = start_daemon(None, "auto", "--limit=memory=3M")
    path = models.rows(tmp_path / "m.json", 2, ballast=2 * MEBIBYTE_OF_WORDS)
    clients = [load(daemon, "large", path), *(uopd.attach("large", daemon.socket) for _ in "abcd")]
    assert b"limit" in command(daemon, "load", "large", path, code=1).stderr
    assert all(client(x=X)[0, 1] == 4 for client in clients)
    command(daemon, "unload", "large")
    assert clients[0](x=X)[0, 1] == 4 and not listed(daemon)
    clients.clear()
    assert eventually(lambda: daemon.status()["bytes_in_use"] == 0)


def test_a_swap_fails_no_call_and_state_moves_on_only_at_a_reset(daemon, tmp_path):
    paths = {factor: models.rows(tmp_path / f"m{factor}.json", factor) for factor in (2, 3)}
    model, done = load(daemon, "m", paths[2]), []
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(lambda: {model(x=X)[0, 0] for _ in iter(lambda: bool(done), True)})
        for factor in (3, 2, 3, 2, 3):
            uopd.publish("m", paths[factor], socket=daemon.socket)
        done.append(True)
    assert seen.result() <= {2, 3} and model(x=X)[0, 0] == 3
    load(daemon, "m", models.rows(tmp_path / "other.json", 7, sizes=(1,)))
    assert model(x=X)[0, 0] == 3, "it moved on to a model with other entries"

    sums = load(daemon, "sums", models.running_sum(tmp_path / "s.json", 2))
    sums(x=X)
    load(daemon, "sums", models.running_sum(tmp_path / "s.json", 10))
    assert sums(x=X)[0, 0] == 4
    sums.reset()
    assert sums(x=X)[0, 0] == 10


def test_calls_that_wait_run_together_and_each_gets_its_own_answer(daemon, tmp_path):
    load(daemon, "m", models.rows(tmp_path / "m.json", 3), "--together=rows")

    def call_often(number):
        model = uopd.attach("m", daemon.socket)
        for turn in range(300):
            x = np.tile(X, (1 + turn % 2, 1)) + 1000 * number + turn
            if number == 0 and turn % 10 == 0 and daemon.device == "cpu":
                with pytest.raises(uopd.UopdError, match="out of bounds"):
                    model(x=-x)
            assert np.array_equal(model(x=x), 3 * x)

    call_often(1)
    assert daemon.status()["calls_run_together"] == 0
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call_often, range(8)))
    assert daemon.status()["calls_run_together"] > 0


def test_of_three_waiting_calls_two_go_first_rather_than_pad_an_entry_of_four(
    start_daemon, tmp_path
):
    cpu = start_daemon("cpu")  # a new one, since its count of shared calls must start at 0
    load(cpu, "m", models.rows(tmp_path / "m.json", 3, sizes=(1, 2, 4)), "--together=rows")
    clients, pid = [uopd.attach("m", cpu.socket) for _ in range(6)], cpu.status()["pid"]
    with ThreadPoolExecutor(len(clients)) as pool:
        for count in (4, 5, 6) * 5:
            os.kill(pid, signal.SIGSTOP)  # so that they all come at once
            calls = [pool.submit(clients[n], x=X + n) for n in range(count)]
            time.sleep(0.01)
            os.kill(pid, signal.SIGCONT)
            assert all(np.array_equal(call.result(), 3 * (X + n)) for n, call in enumerate(calls))
            assert (shared := cpu.status()["calls_run_together"]) % 2 == 0
    assert shared > 0


@pytest.mark.parametrize(
    ("make", "axis", "message"),
    [
        (lambda path: models.running_sum(path, 1), "0", b'each client has its own "total"'),
        (lambda path: models.rows(path, 1, sizes=(4,)), "0", b"entries for several sizes"),
        (lambda path: models.rows(path, 1), "time", b"no rows along axis time"),
    ],
)
def test_a_model_whose_calls_cannot_run_together_says_why(cpu, tmp_path, make, axis, message):
    path = make(tmp_path / "m.json")
    assert message in command(cpu, "load", "m", path, "--together", axis, code=3).stderr


def test_a_wrong_name_is_explained(cpu):
    assert b"1 to 63 letters" in command(cpu, "load", "a/b", VERSION1, code=3).stderr
    assert b'no model is loaded as "nobody"' in command(cpu, "unload", "nobody", code=3).stderr
    with pytest.raises(uopd.UopdError, match="uopd models"):
        uopd.attach("nobody", cpu.socket)


def test_processes_that_load_one_file_share_it_until_the_last_leaves(daemon, tmp_path):
    path = models.rows(tmp_path / "m.json", 2, ballast=MEBIBYTE_OF_WORDS)
    replicas = [load_shared(path, daemon.socket) for _ in range(4)]
    assert daemon.status()["bytes_in_use"] < 2 << 20
    del replicas[0]
    assert [replica(x=X)[0, 0] for replica in replicas] == [2, 2, 2]
    replicas.clear()
    assert eventually(lambda: not listed(daemon) and not daemon.status()["bytes_in_use"])
