"""Blocks in long loops are set aside for other clients, and lose nothing by it."""

import statistics
import threading
import time

import numpy as np
import pytest
import trials
from device.translate.writing import WARPGROUPS, Program, bits_of, column_of, row_of, run
from harness import DEVICE, Daemon

from uopd.library import Status, UopdError

BLOCKS, THREADS, ROUNDS, FACTOR = 3, 64, 20_000, 1664525
ANY_COUNT = "scalar", "i32", 0, 2_000_000_000


@pytest.fixture(scope="module", params=["interpret", "compile"])
def daemon(request):
    with Daemon(DEVICE, request.param) as started:
        yield started


@pytest.fixture
def disturbed(daemon):
    """Another client asks for small things all the time."""
    done = threading.Event()

    def disturb():
        with daemon.session() as other:
            view = trials.upload(other, [1])
            while not done.is_set():
                trials.download(other, view)

    (disturber := threading.Thread(target=disturb)).start()
    yield daemon
    done.set()
    disturber.join()


@pytest.mark.parametrize("apart", [True, False], ids=["apart", "together"])
def test_threads_keep_their_values_and_local_memory(disturbed, apart):
    p, seeds = Program("stirring"), np.arange(BLOCKS * THREADS, dtype=np.uint32) ** 5
    out, rounds = p.add("buffer", "u32", seeds.size), p.add(*ANY_COUNT)
    held, shared = p.add("private", "u32", 1), p.add("local", "u32", THREADS)
    thread = p.add("thread", "i32", 0, THREADS)
    seed = out[(at := p.block(0, BLOCKS) * THREADS + thread)]
    with p.range(2):
        shared[thread] = seed
        with p.range(rounds + thread % 2 if apart else rounds) as number:
            held[0] = held[0] * FACTOR + number.cast("u32")
            if not apart:
                p.add("barrier", "")
        p.add("barrier", "")
        held[0] = held[0] + shared[THREADS - 1 - thread]
        p.add("barrier", "")
    out[at] = held[0] + seed

    expected, longer = np.zeros_like(seeds), (np.arange(seeds.size) % 2 == 1) & apart
    for _ in range(2):
        for number in range(ROUNDS):
            expected = expected * FACTOR + number
        expected = np.where(longer, expected * FACTOR + ROUNDS, expected)
        expected += seeds.reshape(BLOCKS, THREADS)[:, ::-1].ravel()
    np.testing.assert_array_equal(run(disturbed, p, seeds, scalars=[ROUNDS]), expected + seeds)


def test_stages_keep_their_tiles(disturbed):
    p, count = Program("staged"), 3 if DEVICE.startswith("cpu") else ROUNDS
    values = np.random.default_rng(0).integers(-2, 3, (128, 64))
    out, given = p.add("buffer", "f32", WARPGROUPS * 64 * 8), p.add("buffer", "f16", values.size)
    rounds, sums = p.add(*ANY_COUNT), p.add("private", "f32", 4)
    stage = p.stage(given, 128, 64, 2, 64, 64)
    warpgroup, row, column = p.warpgroups()
    p.copy(stage, 0, 0, 0, 0)
    with p.range(rounds) as number:
        p.copy(stage, 1, 0, number % 2 * 64, 0)
        p.wgmma(sums, p.tile(stage, 0), p.tile(stage, 1), 16, adds=True)
    for i in range(4):
        out[(warpgroup * 64 + row + row_of(i)) * 8 + column + column_of(i)] = sums[i]

    others = (count + 1) // 2 * values[:8, :16] + count // 2 * values[64:72, :16]
    found = np.empty((WARPGROUPS, 64, 8), np.float32)
    found = run(disturbed, p, found, bits_of(values, "f16"), scalars=[count])
    np.testing.assert_array_equal(found, [values[:64, :16] @ others.T] * WARPGROUPS)


@pytest.mark.harmful
def test_small_jobs_go_on_beside_blocks_that_never_end(daemon):
    with daemon.session() as hog, daemon.session() as other:
        counts = trials.start_endless(hog, trials.ENDLESS_BLOCKS)
        trials.check_arithmetic(other)  # for which the worker must park, if it is compiled
        view, times, end = trials.upload(other, [7]), [], time.monotonic() + 1.5
        while (start := time.monotonic()) < end:
            assert trials.download(other, view) == [7]
            times.append(time.monotonic() - start)
        assert statistics.median(times) < 0.02
        hog.cancel()
        with pytest.raises(UopdError) as caught:
            hog.synchronize()
        assert caught.value.status == Status.CANCELLED
        assert trials.download(hog, counts)[1] > 0
