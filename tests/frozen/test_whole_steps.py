"""State is only ever seen, saved or left at the end of a whole step."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frozen import models

import uopd
from uopd import Status, UopdError

QUICK, ENDLESS = {"spins": 0, "x": 0}, {"spins": -1, "x": 0}


@pytest.fixture(params=["loaded", "attached"])
def model(request, cpu, tmp_path):
    path = models.counters(tmp_path / "m.json", ballast=1 << 17)
    if request.param == "loaded":
        yield uopd.load(path, cpu.socket)
        return
    uopd.publish("counters", path, socket=cpu.socket)
    attached = uopd.attach("counters", cpu.socket)
    uopd.unload("counters", cpu.socket)
    yield attached


@pytest.fixture
def saved(tmp_path):
    def save(model):
        model.save(tmp_path / "saved.safetensors")
        weights = models.read_weights(tmp_path / "saved.safetensors")
        return weights["first"][0], weights["last"][0]

    return save


@pytest.mark.parametrize("way", ["calls", "a loop"])
def test_a_save_beside_a_thread_that_trains_has_whole_steps(model, saved, way):
    def train():
        for _ in model.loop(inputs=QUICK) if way == "a loop" else iter(lambda: model(**QUICK), 0):
            started.set()
            if done.is_set():
                break

    started, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        started.wait(30)
        try:
            counts = [saved(model) for _ in range(10)]
        finally:
            done.set()
        training.result()
    assert all(first == last > 0 for first, last in counts)


def test_a_step_beside_a_write_sees_all_of_it_or_none(cpu, tmp_path):
    size = 1 << 20
    ends = [
        {"copy": ["w", 4 * at, 4], "to": ["out", 4 * n, 4]} for n, at in enumerate((0, size - 1))
    ]
    entry = {"name": "ends", "outputs": [models.array("out", 2)], "calls": ends}
    path = models.write(tmp_path / "m.json", {"w": [0] * size}, [], entries=[entry])
    model, done = uopd.load(path, cpu.socket), threading.Event()
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(lambda: {tuple(model()) for _ in iter(done.is_set, True)})
        for turn in range(20):
            model.state["w"] = np.full(size, turn, np.int32)
            if turn % 2:
                model.reset()
        done.set()
    assert all(first == last for first, last in seen.result())


def spins_for(model, seconds):
    start = time.monotonic()
    model(spins=200_000, x=0)
    return min(int(200_000 * seconds / (time.monotonic() - start)), 10**9)


def test_leaving_a_loop_of_long_rounds_lets_the_round_finish(cpu, tmp_path, saved):
    model = uopd.load(models.counters(tmp_path / "m.json"), cpu.socket)
    for _ in model.loop(inputs={"spins": spins_for(model, 0.7), "x": 0}):
        break
    first, last = saved(model)
    assert first == last < 10


def test_another_threads_call_does_not_wait_for_the_rest_of_a_loop(cpu, tmp_path):
    model = uopd.load(models.counters(tmp_path / "m.json"), cpu.socket)
    rounds = model.loop(inputs={"spins": spins_for(model, 0.003), "x": 0})
    next(rounds)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(model, **QUICK).result() < 1000


USES = {
    "save": lambda model, saved: saved(model),
    "read": lambda model, _: model.state["last"],
    "write": lambda model, _: model.state.__setitem__("last", [0]),
    "reset": lambda model, _: model.reset(),
    "seed": lambda model, _: model.seed(0),
}


@pytest.mark.parametrize("use", USES)
def test_state_cannot_be_used_from_a_loop_that_the_device_is_ahead_of(model, saved, use):
    for count in model.loop(20, inputs=QUICK):
        if count == 10:
            with pytest.raises(UopdError, match="has run ahead of this loop"):
                USES[use](model, saved)
        if count == 20:
            assert saved(model) == (20, 20)


def fault(model):
    with pytest.raises(UopdError, match="out of bounds"):
        model(spins=0, x=-1)


def cancel(model):
    timer = threading.Timer(0.05, model.session.cancel)
    timer.start()
    with pytest.raises(UopdError, match="cancelled"):
        model(**ENDLESS)
    timer.join()


def cancel_a_loop(model):
    timer = threading.Timer(0.05, model.session.cancel)
    timer.start()
    with pytest.raises(UopdError, match="cancelled"):
        list(model.loop(inputs=ENDLESS))
    timer.join()


def interrupt_and_cancel(model):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        model(**ENDLESS)
    signal.signal(signal.SIGINT, previous)
    model.session.cancel()
    with pytest.raises(UopdError, match="cancelled"):
        model.session.synchronize()


@pytest.mark.harmful
@pytest.mark.parametrize("mishap", [fault, cancel, cancel_a_loop, interrupt_and_cancel])
def test_state_that_a_failed_step_left_is_refused_until_it_is_mended(model, saved, mishap):
    mishap(model)
    for use in USES["save"], USES["read"]:
        with pytest.raises(UopdError, match="failed part of the way"):
            use(model, saved)
    assert not model.state["ballast"].any()
    if mishap is fault:
        model.state["first"] = model.state["last"] = [0]
    else:
        model.reset()
    model(**QUICK)
    assert saved(model) == (1, 1)


def test_a_loop_that_is_cancelled_between_rounds_leaves_whole_state(model, saved):
    rounds = model.loop(inputs={"spins": 20_000, "x": 0})
    next(rounds)
    model.session.cancel()
    with pytest.raises(UopdError) as failure:
        list(rounds)
    first, last = saved(model)
    assert failure.value.status == Status.CANCELLED and first == last
