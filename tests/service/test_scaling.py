"""Ten times the programs, buffers or items costs about ten times the daemon's time, or less."""

import functools
import time
from pathlib import Path

import pytest
import trials

from uopd.library import Batch, Call, Scalar, View


def many_programs(session, count):
    view = trials.upload(session, [0] * 32)
    for factor in range(count):
        program = session.program_create(trials.affine(32, factor))
        session.run(trials.one_call(program, [view, view], 1))


def many_buffers(session, count):
    """Frees every other buffer and makes larger ones, so that a search of the holes would show."""
    buffers = [session.buffer_create(256) for _ in range(count)]
    for buffer in buffers[::2]:
        session.buffer_destroy(buffer)
    for _ in range(count // 2):
        session.buffer_create(1024)


def run_over(session, views):
    program, count = session.program_create(trials.affine(32, 1)), len(views)
    pairs = [view for view in views for _ in range(2)]
    session.run(Batch([Call(program, 2, 1)] * count, pairs, [Scalar(1)] * count))


def dependent_items(session, count):
    view = trials.upload(session, [0] * 32)
    run_over(session, [view] * count)
    assert trials.download(session, view) == [count] * 32


def independent_items(session, count):
    whole = trials.upload(session, [0] * 32 * count)
    run_over(session, [View(whole.buffer, 0, 128 * (i * 7919 % count), 128) for i in range(count)])
    assert trials.download(session, whole) == [1] * 32 * count


def test_compiled_programs_do_not_each_take_memory_maps(start_daemon):
    """A process has 65,530, and a shared object takes four or five."""
    with start_daemon("cpu", "compile").session() as session:
        maps, view = Path(f"/proc/{session.status()['pid']}/maps"), trials.upload(session, [0] * 32)
        before, factors = len(maps.read_text().splitlines()), range(1, 200, 2)
        calls = [Call(session.program_create(trials.affine(32, n)), 2, 1) for n in factors]
        session.run(Batch(calls, [view] * 2 * len(calls), [Scalar(1)] * len(calls)))
        expected = functools.reduce(lambda word, n: (word * n + 1) % trials.WORD, factors, 0)
        assert trials.download(session, view) == [expected] * 32
        assert session.status()["items"]["compiled"] == len(calls)
        assert len(maps.read_text().splitlines()) - before < len(calls)


def loop_seconds(server):
    """The processor time of the daemon's loop: unlike the clock, a busy machine hardly moves it."""
    return int(Path(f"/proc/{server}/schedstat").read_text().split()[0]) / 1e9


def cost(daemon, work, count):
    with daemon.session() as monitor:
        server = monitor.status()["pid"]
        start = loop_seconds(server)
        with daemon.session() as session:
            work(session, count)
            session.synchronize()
        while monitor.status()["clients"]:
            time.sleep(0.005)
        return loop_seconds(server) - start


@pytest.mark.parametrize(
    ("work", "count"),
    [
        (many_programs, 500),
        (many_buffers, 2000),
        (dependent_items, 4000),
        (independent_items, 4000),
    ],
)
def test_cost_grows_in_proportion(start_daemon, work, count):
    daemon = start_daemon("cpu", "interpret")
    growths = []
    while len(growths) < 3 and min(growths, default=100) > 20:  # quadratic work would give 100
        small = cost(daemon, work, count)
        growths.append(cost(daemon, work, 10 * count) / small)
    print(f"{work.__name__}: {count} took {small * 1e3:.1f} ms; ten times: {growths[-1]:.1f} x")
    assert min(growths) <= 20
