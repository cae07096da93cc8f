"""Makes calls of a resident model run together."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import trials

import uopd

ATTEMPTS = 20


@contextmanager
def paused(pid):
    """The requests that are made meanwhile then come to the daemon all at once."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
        time.sleep(0.02)
    finally:
        os.kill(pid, signal.SIGCONT)


def model_status(session, name):
    return next(each for each in session.status()["models"] if each["name"] == name)


def in_one_run(name, socket, callers, prepare=lambda model, number: None):
    """Returns the result of a call with each of the `callers` inputs, all from one shared run. Each
    has a new attachment, which `prepare` is given first."""
    session = uopd.Session(socket)
    for _ in range(ATTEMPTS):
        leader, *models = (uopd.attach(name, socket) for _ in range(1 + len(callers)))
        for number, model in enumerate(models):
            prepare(model, number)
        before = model_status(session, name)
        calls = behind(leader, callers[0], [*zip(models, callers, strict=True)], session, name)
        results = [call.result() for call in calls]
        if model_status(session, name)["device_runs"] == before["device_runs"] + 2:
            return results
    raise AssertionError(f"in {ATTEMPTS} attempts, the calls never all ran together")


def behind(leader, inputs, calls, session, name):
    """The leader's call is stuck behind an endless batch, and holds the model's turn until the
    other `calls` are all waiting. Returns their futures."""
    runs = model_status(session, name)["runs"]

    def await_runs(count):
        assert trials.eventually(lambda: model_status(session, name)["runs"] >= runs + count)

    trials.start_endless(leader.session)
    with ThreadPoolExecutor(1 + len(calls)) as pool:
        try:
            pool.submit(leader, **inputs)
            await_runs(1)
            futures = [pool.submit(model, **each) for model, each in calls]
            await_runs(1 + len(calls))
            time.sleep(0.02)  # for their inputs to arrive
        finally:
            leader.session.cancel()
    return futures
