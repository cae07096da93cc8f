"""uopd.load and what it returns: calls, loops and saving, on files written by hand."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from batches import SCALE, VERSION1, gather, identity
from harness import Daemon

import uopd
from uopd import Frozen, Status, UopdError

START = {"x": [0, 0], "n": 0}


@pytest.fixture(params=["shared", "stream"])
def model(cpu: Daemon, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Frozen:
    monkeypatch.setenv("UOPD_SHARE", "1" if request.param == "shared" else "0")
    return uopd.load(VERSION1, cpu.socket)


def test_a_version_1_file_runs_everywhere_and_says_where_it_may_be_slower(each_daemon: Daemon):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = uopd.load(VERSION1, each_daemon.socket)
    assert ["may be slower" in str(w.message) for w in caught] == [True] * (
        each_daemon.device != "cpu"
    )
    for call in (1, 2):
        result = model(x=np.array([3, 4], np.int32), n=-5)
        assert {k: v.tolist() for k, v in result.items()} == {
            "y": [-1, 19],
            "first": -1,
            "calls": call,
        }


def test_loading_does_not_import_tinygrad(cpu: Daemon):
    script = """
        import sys, uopd
        assert "numpy" not in sys.modules
        print(uopd.load(sys.argv[1])(x=[1, 2, 3, 4]).tolist(), "tinygrad" in sys.modules)
    """
    assert cpu.run(script, str(SCALE)).stdout == "[3.0, 5.0, 7.0, 9.0] False\n"


def test_an_array_may_lie_in_memory_in_any_way(cpu: Daemon, tmp_path: Path):
    model = uopd.load(identity(tmp_path, "f32", (2, 3)), cpu.socket)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(2, 3)
    for given in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x.repeat(2, 1)[:, ::2],
        read_only,
        x.tolist(),
    ):
        np.testing.assert_array_equal(model(x=given), x)


@pytest.mark.parametrize("shape", [(), (0, 3), (3 << 20,)])
def test_an_array_may_have_any_size(cpu: Daemon, tmp_path: Path, shape: tuple[int, ...]):
    x = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    y = uopd.load(identity(tmp_path, "u8", shape), cpu.socket)(x=x)
    np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [0, 0]}, r'input "n" \(integer from -5 to 5000\) is missing'),
        ({**START, "z": 0}, 'no input "z"; the model has "x", "n"'),
        ({**START, "x": np.zeros(2)}, r"expected int32 \[2\], found float64 \[2\]"),
        ({**START, "x": np.zeros((1, 2), np.int32)}, r"found int32 \[1, 2\]"),
        ({**START, "x": [0.5, 1]}, "cannot hold"),
        ({**START, "x": [2**31, 1]}, "cannot hold"),
        ({**START, "x": [[1], [1, 2]]}, "different lengths"),
        ({**START, "x": "12"}, "found str"),
        ({**START, "n": 2**64 + 1}, "integer from -5 to 5000, found 18446744073709551617"),
        ({**START, "n": 1.0}, "found float"),
    ],
)
def test_a_wrong_input_is_named(cpu: Daemon, inputs: dict[str, object], message: str):
    with pytest.raises(UopdError, match=message):
        uopd.load(VERSION1, cpu.socket)(**inputs)


def test_threads_get_the_outputs_of_their_own_inputs(model: Frozen):
    def work(n: int) -> bool:
        return all(model(x=[i, 0], n=n)["y"].tolist() == [i + 1 + n, 20 + n] for i in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [0, 1000, 2000, 3000]))
    assert model(**START)["calls"] == 401


@pytest.mark.harmful
def test_a_fault_fails_one_call(cpu: Daemon, tmp_path: Path):
    model = uopd.load(gather(tmp_path), cpu.socket)
    with pytest.raises(UopdError, match="gather") as failure:
        model(x=4)
    assert failure.value.status == Status.FAULT
    assert model(x=3) == 4


@pytest.mark.harmful
def test_ctrl_c_ends_a_wait_and_the_session_still_works(cpu: Daemon, tmp_path: Path):
    model = uopd.load(gather(tmp_path), cpu.socket)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        model(x=-1)
    signal.signal(signal.SIGINT, previous)
    model.session.cancel()
    with pytest.raises(UopdError) as failure:
        model.session.synchronize()
    assert failure.value.status == Status.CANCELLED
    assert model(x=0) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.harmful
def test_a_signal_handler_runs_during_a_wait_and_may_wait_itself(cpu: Daemon, tmp_path: Path):
    model = uopd.load(gather(tmp_path), cpu.socket)

    def handle(*_: object) -> None:
        threading.Timer(0.3, model.session.cancel).start()
        with pytest.raises(UopdError, match="cancelled"):
            model.session.synchronize()

    previous = signal.signal(signal.SIGUSR1, handle)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(UopdError) as failure:
        model(x=-1)
    signal.signal(signal.SIGUSR1, previous)
    assert failure.value.status == Status.CANCELLED


@pytest.mark.harmful
def test_a_dead_daemon_is_an_exception(daemon: Daemon):
    model = uopd.load(VERSION1, daemon.socket)
    rounds = model.loop(inputs=START)
    next(rounds)
    daemon.kill()
    with pytest.raises(UopdError, match="went away"):
        list(rounds)
    with pytest.raises(UopdError, match="went away"):
        model(**START)


def test_a_dropped_model_frees_its_memory(daemon: Daemon):
    model = uopd.load(VERSION1, daemon.socket)
    session = model.session
    assert session.status()["bytes_in_use"] > 0
    del model
    session.synchronize()
    assert session.status()["bytes_in_use"] == 0


def test_a_session_may_close_under_its_model_and_loop(cpu: Daemon):
    model = uopd.load(VERSION1, cpu.socket)
    rounds = model.loop(inputs=START)
    next(rounds)
    model.session.close()
    with pytest.raises(UopdError, match="closed"):
        model(**START)
    with pytest.raises(UopdError, match="closed"):
        list(rounds)


# ---- Loops ----


def test_a_loop_feeds_and_advances_as_steps_would(model: Frozen):
    rounds = model.loop(2500, inputs=START, feed={"x": "y"}, advance={"n": 2})
    expected = itertools.accumulate(1 + 2 * i for i in range(2500))
    assert [int(result["first"]) for result in rounds] == list(expected)
    assert model(**START)["calls"] == 2501


@pytest.mark.parametrize("last", [1, 7, 1024, 1025])
def test_a_stop_value_ends_the_loop_with_no_round_after_it(model: Frozen, last: int):
    stop = {"first": [12345, -last]}
    rounds = model.loop(inputs={"x": [0, 0], "n": -2}, feed={"x": "y"}, stop=stop)
    assert [int(result["first"]) for result in rounds] == list(range(-1, -last - 1, -1))
    assert model(**START)["calls"] == last + 1


def test_an_integer_that_leaves_its_range_ends_the_loop_after_its_last_good_round(model: Frozen):
    rounds = model.loop(inputs=START, advance={"n": -2})
    assert [int(next(rounds)["first"]) for _ in range(3)] == [1, -1, -3]
    with pytest.raises(UopdError, match='input "n" is -6'):
        next(rounds)


@pytest.mark.harmful
def test_a_fault_ends_the_loop_after_its_last_good_round(cpu: Daemon, tmp_path: Path):
    model = uopd.load(gather(tmp_path), cpu.socket)
    rounds = model.loop(inputs={"x": 0}, feed={"x": "out"})
    assert [int(next(rounds)) for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(UopdError, match="gather"):
        next(rounds)
    assert model(x=0) == 1


def test_leaving_a_loop_cancels_it_and_nothing_else(model: Frozen):
    for _ in range(20):
        for _ in model.loop(inputs=START):
            break
        assert model(**START)["calls"] + 1 == model(**START)["calls"]


def test_another_thread_can_cancel_a_loop(model: Frozen):
    def cancel_until(done: threading.Event) -> None:
        while not done.wait(0.01):
            model.session.cancel()

    threading.Thread(target=cancel_until, args=(done := threading.Event(),)).start()
    with pytest.raises(UopdError) as failure:
        for _ in model.loop(inputs=START):
            pass
    done.set()
    assert failure.value.status == Status.CANCELLED


def test_a_slow_reader_holds_back_only_its_own_loop(model: Frozen):
    slow = model.loop(3000, inputs=START, feed={"x": "y"})
    assert next(slow)["first"] == 1
    calls = model(x=[77, 77], n=0)["calls"]
    time.sleep(0.1)
    assert model(**START)["calls"] == calls + 1 < 3000
    assert len(list(model.loop(5, inputs=START))) == 5
    assert [int(result["first"]) for result in slow] == list(range(2, 3001))


@pytest.mark.parametrize("size", [256 << 10, (256 << 10) + 1])
def test_a_round_may_be_large(cpu: Daemon, tmp_path: Path, size: int):
    x = np.random.default_rng(0).integers(0, 255, size, np.uint8)
    model = uopd.load(identity(tmp_path, "u8", (size,)), cpu.socket)
    rounds = model.loop(40, inputs={"x": x}, feed={"x": "out"})
    assert [np.array_equal(result, x) for result in rounds] == [True] * 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed": {"x": "first"}}, r'"first" \(i32 \[\]\) cannot feed input "x"'),
        ({"feed": {"n": "y"}}, "cannot feed"),
        ({"feed": {"x": "z"}}, 'no output "z"'),
        ({"advance": {"x": 1}}, "only integer inputs"),
        ({"advance": {"n": 2**64}}, "does not fit"),
        ({"stop": {"y": 1}}, "one integer or bool"),
        ({"stop": {"first": 2**32}}, "can never be"),
        ({"stop": {"first": 1, "calls": 1}}, "one output"),
        ({"rounds": -1}, "-1 rounds"),
    ],
)
def test_a_wrong_loop_is_refused_at_once(cpu: Daemon, options: dict[str, object], message: str):
    with pytest.raises(UopdError, match=message):
        uopd.load(VERSION1, cpu.socket).loop(inputs=START, **options)


# ---- Saving ----


def test_saving_keeps_state_and_changes_only_the_weights(
    model: Frozen, cpu: Daemon, tmp_path: Path
):
    path = tmp_path / "état 1.json"
    model.save(path)
    text = path.read_text()
    model(**START)
    model.save(path)
    assert path.read_text() == text
    assert json.loads(text)["programs"] == json.loads(VERSION1.read_text())["programs"]
    assert sorted(os.listdir(tmp_path)) == ["état 1.json", "état 1.safetensors"]
    assert uopd.load(path, cpu.socket)(**START)["calls"] == 2


@pytest.mark.harmful
def test_a_failed_save_leaves_the_old_files(daemon: Daemon, tmp_path: Path):
    model = uopd.load(VERSION1, daemon.socket)
    model.save(tmp_path / "m.json")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UopdError, match=r"absent/m\.json: cannot write it"):
        model.save(tmp_path / "absent" / "m.json")
    daemon.kill()
    with pytest.raises(UopdError, match="went away"):
        model.save(tmp_path / "m.json")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weights_that_are_missing_or_anothers_are_refused(cpu: Daemon, tmp_path: Path):
    path = Path(shutil.copy(VERSION1, tmp_path))
    with pytest.raises(
        UopdError, match=r"version1\.json: weights version1\.safetensors: cannot open"
    ):
        uopd.load(path, cpu.socket)
    uopd.load(VERSION1, cpu.socket).save(tmp_path / "other.json")
    (tmp_path / "other.safetensors").rename(path.with_suffix(".safetensors"))
    with pytest.raises(UopdError, match="saved with another batch"):
        uopd.load(path, cpu.socket)
    path.write_text(path.read_text().replace('"weights": "version1.safetensors",', ""))
    with pytest.raises(UopdError, match='"weights" is missing'):
        uopd.load(path, cpu.socket)
