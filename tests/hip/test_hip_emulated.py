"""AMD machine code serves DEV=UOPD through the real daemon, in tinygrad's emulator."""

import contextlib
import io
import time

import numpy as np
import pytest
from cards import TARGETS
from tinygrad import Tensor, TinyJit
from trials import (
    ENDLESS_BLOCKS,
    SCATTER,
    affine,
    check_arithmetic,
    download,
    one_call,
    start_endless,
    upload,
)

from uopd import Status, UopdError

SECONDS, WORDS = 900, 2048
pytestmark = pytest.mark.timeout(SECONDS)
each_tier = pytest.mark.parametrize("tier", ["interpret", "compile"])


@pytest.fixture(params=TARGETS)
def emulated(card, emulator, request):
    card.env |= {"STAND_IN_TARGET": request.param, "STAND_IN_EMULATOR": emulator}
    return card


def random_array(seed, *shape):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype(np.float32)


def elementwise():
    x, y = random_array(1, 4099), random_array(2, 4099)
    a, b = Tensor(x), Tensor(y)
    ours = ((a * b + 1).abs().sqrt() + a.exp() - b.relu()).numpy()
    expected = np.sqrt(np.abs(x.astype(float) * y + 1)) + np.exp(x) - np.maximum(y, 0)
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
    whole, divisor = (x * 1000).astype(np.int32), np.arange(4099, dtype=np.int32) % 9 + 1
    np.testing.assert_array_equal((Tensor(whole) // Tensor(divisor)).numpy(), whole // divisor)


def reductions():
    x = random_array(3, 24, 1024)
    np.testing.assert_allclose(Tensor(x).sum(1).numpy(), x.sum(1), rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(Tensor(x).max().numpy(), x.max())


def matmul():
    """Small matrices, since the tiles of large ones outgrow the interpreter's registers."""
    x, y = (
        random_array(4, 12, 16, 32).astype(np.float16),
        random_array(5, 12, 32, 16).astype(np.float16),
    )
    ours = Tensor(x).matmul(Tensor(y), dtype="float").numpy()
    np.testing.assert_allclose(ours, x.astype(float) @ y.astype(float), rtol=1e-4, atol=1e-4)


def jitted_chain():
    @TinyJit
    def step(x):
        for _ in range(4):
            x = (x.flip(0) * 3 + x).contiguous()
        return x.realize()

    for seed in range(5):
        x = (random_array(seed, 8192) * 100).astype(np.int32)
        ours = step(Tensor(x).realize()).numpy()
        for _ in range(4):
            x = x[::-1] * 3 + x
        np.testing.assert_array_equal(ours, x)


def run_all():
    """Returns the programs' text."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for case in (elementwise, reductions, matmul, jitted_chain):
            case()
    return printed.getvalue()


@each_tier
def test_tinygrad_agrees_with_numpy(emulated, tier):
    daemon = emulated.serve(tier)
    env = {"DEBUG": "4", "UOPD_WITHOUT": "elements"}  # which would take the matmul from the wmma
    printed = daemon.call(run_all, env=env, timeout=SECONDS)
    assert all(op in printed for op in ("= local ", "barrier", "= wmma ", "= shuffle "))
    items = daemon.status()["items"]
    assert items["compiled" if tier == "compile" else "interpreted"] > 20
    assert items["interpreted" if tier == "compile" else "compiled"] == 0


def test_a_new_generation_takes_over_from_the_interpreter(emulated):
    with emulated.serve().session() as session:
        for factor in (3, 5):
            generations = len(emulated.code_objects("worker"))
            compiled = session.status()["items"]["compiled"]
            program = session.program_create(affine(WORDS, factor))
            words = np.arange(WORDS, dtype=np.uint32)
            view = upload(session, words)
            while session.status()["items"]["compiled"] < compiled + 2:
                session.run(one_call(program, [view, view], 7))
                words = words * np.uint32(factor) + np.uint32(7)
                assert download(session, view) == words.tolist()
            assert len(emulated.code_objects("worker")) > generations
        assert session.status()["items"]["interpreted"]


@each_tier
def test_a_stray_access_and_an_endless_loop_are_stopped(emulated, tier):
    with (daemon := emulated.serve(tier)).session() as session:
        session.run(one_call(session.program_create(SCATTER), [upload(session, [2, 0])]))
        with pytest.raises(UopdError, match="out of bounds"):
            session.synchronize()
        start_endless(session, ENDLESS_BLOCKS)
        time.sleep(2)
        with daemon.session() as other:  # for which its blocks are set aside
            assert download(other, upload(other, [7])) == [7]
        session.cancel()
        with pytest.raises(UopdError) as raised:
            session.synchronize()
        assert raised.value.status == Status.CANCELLED
        check_arithmetic(session)


def test_the_doctor_finds_nothing_wrong(emulated):
    code, page = emulated.uopd("doctor", "--device", "hip", "--patience", "5")
    assert code == 0 and "2 instructions agree" in page, page


@pytest.mark.parametrize("kilohertz", [25000, 27000])
def test_the_workers_clock_keeps_time_at_any_rate_of_the_counter(emulated, kilohertz):
    emulated.env["STAND_IN_COUNTER"] = str(kilohertz)
    code, page = emulated.uopd("doctor", "--device", "hip", "--patience", "5", "residence")
    assert code == 0, page
