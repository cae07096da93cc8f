"""A script goes on in a forked child, and after its daemon died."""

import multiprocessing
import os
import signal
import time

import pytest
from tinygrad import Tensor, TinyJit

from uopd import Session, UopdError


def warm_up():
    """Fills each of tinygrad's caches: of memory, of programs, of graphs, and the random state."""
    Tensor.manual_seed(0)
    jit = TinyJit(lambda x: ((x + 1).contiguous() * 2).realize())
    for _ in range(3):
        jit(Tensor([1.0, 2.0]))
    (Tensor([1.0, 2.0]) + 1).realize()
    return Tensor([1.0, 2.0]).realize(), jit, Tensor.rand(4).tolist()


def carry_on(old, jit, drawn):
    fresh = Tensor.rand(4).tolist()
    assert fresh != drawn and len(set(fresh)) == 4
    assert (Tensor([3.0, 4.0]) + 1).tolist() == [4, 5]
    messages = set()
    for attempt in old.tolist, lambda: (old + 1).tolist(), lambda: jit(Tensor([1.0, 2.0])):
        with pytest.raises(UopdError) as raised:
            attempt()
        messages.add(str(raised.value))
    jit.reset()
    assert [jit(Tensor([n, 0.0])).tolist() for n in range(3)] == [[2, 2], [4, 2], [6, 2]]
    return messages


def fork_a_worker():
    made, context = warm_up(), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    worker = context.Process(target=lambda: answers.put(carry_on(*made)))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return answers.get(), made[0].tolist()


def test_a_forked_worker_has_a_session_of_its_own(daemon):
    (message,), parents = daemon.call(fork_a_worker)
    assert "belongs to the process that forked this one" in message and parents == [1, 2]


def outlive_a_crash():
    made, witness = warm_up(), Session()
    os.kill(witness.status()["pid"], signal.SIGKILL)
    with pytest.raises(UopdError, match="went away"):
        while True:
            witness.synchronize()
            time.sleep(0.01)
    Session().close()  # the supervisor has started another
    return carry_on(*made)


@pytest.mark.harmful
def test_new_tensors_work_after_a_crash_and_old_ones_say_that_they_are_lost(daemon):
    (message,) = daemon.call(outlive_a_crash)
    assert "was lost when the daemon went away" in message
