"""Calls that last long, or for ever, hold up no other."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest
import trials
from frozen import models
from trials import eventually

import uopd
from uopd import Status, UopdError

PATIENCE_SECONDS = 30
SHARE = 24  # of the queues, for one user


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("cpu", "interpret", "--workgroups=1")


@pytest.fixture
def pool(daemon):
    """Threads for calls, which the daemon's end lets go of if they never return."""
    with ThreadPoolExecutor(4) as threads:
        yield threads
        daemon.kill()


@contextlib.contextmanager
def endless_calls(daemon, count):
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(daemon.session()) for _ in range(count)]
        programs = [session.program_create(trials.ENDLESS) for session in sessions]
        views = [trials.upload(session, [0, 0]) for session in sessions]
        for session, program, view in zip(sessions, programs, views, strict=True):
            session.run(trials.one_call(program, [view]))
        assert eventually(lambda: daemon.status()["items"]["interpreted"] >= SHARE)
        yield sessions


@pytest.mark.parametrize("count", [SHARE, SHARE + 6])
def test_a_small_call_runs_beside_any_number_of_its_users_endless_ones(daemon, pool, folder, count):
    model = uopd.load(models.counters(folder / "m.json"), daemon.socket)
    with endless_calls(daemon, count):
        pool.submit(trials.check_arithmetic, daemon.session()).result(PATIENCE_SECONDS)
        assert pool.submit(model, spins=3, x=0).result(PATIENCE_SECONDS) == 1


def test_a_call_that_gives_way_to_others_changes_its_state_once(daemon, pool, folder):
    model = uopd.load(models.counters(folder / "m.json"), daemon.socket)
    with endless_calls(daemon, SHARE + 4) as sessions:
        before = daemon.status()["items"]["interpreted"]
        call = pool.submit(model, spins=2_000_000, x=0)
        assert eventually(lambda: daemon.status()["items"]["interpreted"] > before + 14, 10)
        sessions[-1].cancel()
        with pytest.raises(UopdError) as failure:
            sessions[-1].synchronize()
        assert failure.value.status == Status.CANCELLED
    assert call.result(PATIENCE_SECONDS) == 1 and model.state["first"] == 1


CALL = """
import sys, uopd
model = uopd.attach("rows", sys.argv[1])
print(flush=True), input()
model(x=[-1])
"""


def spinning_rows(path):
    """Each row spins as long as its input says, and gives that back."""
    entries = [
        {
            "name": f"rows{size}",
            "inputs": [models.array("x", size)],
            "outputs": [models.array("out", size)],
            "calls": [
                *({"program": "spin", "views": [["x", 4 * n, 4], "spun"]} for n in range(size)),
                {"copy": "x", "to": "out"},
            ],
        }
        for size in (1, 2, 4)
    ]
    scratch = [models.array("spun", kind="scratch")]
    return models.write(path, {}, scratch, entries=entries, programs={"spin": models.SPIN})


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "alive"])
def test_an_endless_call_lets_go_of_those_that_run_together_with_it(
    daemon, pool, folder, spawn, killed
):
    uopd.publish("rows", spinning_rows(folder / "m.json"), together=0, socket=daemon.socket)
    holder, other = (uopd.attach("rows", daemon.socket) for _ in range(2))
    hog = spawn([sys.executable, "-c", CALL, daemon.socket], stdin=PIPE, stdout=PIPE)
    hog.stdout.readline()
    held = pool.submit(holder, x=[-1])  # the next two gather behind this one
    while not daemon.status()["models"][0]["runs"]:
        continue
    hog.stdin.write(b"\n"), hog.stdin.flush()
    call = pool.submit(other, x=[3])
    assert eventually(lambda: daemon.status()["models"][0]["runs"] == 3)
    holder.session.cancel()
    assert held.exception(PATIENCE_SECONDS)
    if killed:
        time.sleep(0.05)
        hog.kill()
    assert call.result(PATIENCE_SECONDS // 3) == [3]
    hog.kill()
    assert eventually(lambda: daemon.status()["parked"])
