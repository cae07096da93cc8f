"""Makes calls of a resident model run together."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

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
    has a new attachment, which `prepare` is given first. A further call leads, and runs alone."""
    session = uopd.Session(socket)
    for _ in range(ATTEMPTS):
        models = [uopd.attach(name, socket) for _ in range(1 + len(callers))]
        for number, model in enumerate(models):
            model(**callers[max(number - 1, 0)])  # so that it has all its memory
            model.reset()
            prepare(model, max(number - 1, 0))
        before = model_status(session, name)["device_runs"]
        with ThreadPoolExecutor(len(models)) as pool:
            with paused(session.status()["pid"]):
                pairs = zip(models, [callers[0], *callers], strict=True)
                calls = [pool.submit(model, **inputs) for model, inputs in pairs]
            results = [call.result() for call in calls]
        if model_status(session, name)["device_runs"] == before + 2:
            return results[1:]
    raise AssertionError(f"in {ATTEMPTS} attempts, the calls never all ran together")
