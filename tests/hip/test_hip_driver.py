"""The driver against the stand-in: finding a card, keeping the rules, and failing well."""

import ctypes.util
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from cards import ABORT, ILLEGAL_ADDRESS, INVALID_DEVICE, OUT_OF_MEMORY, Card
from trials import THREADS, affine, check_arithmetic, download, one_call, start_endless, upload

from uopd import Status, UopdError
from uopd.library import Batch, Call, Scalar, View

BIG = 300 << 20  # more than the pool has in hand


def refusal(card, device="hip"):
    code, output = card.uopd("serve", "--device", device, "--socket", card.folder / "socket")
    assert code == 1, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_without_rocm_it_says_so(card):
    if ctypes.util.find_library("amdhip64") or Path("/opt/rocm").exists():
        pytest.skip("this machine has ROCm")
    card.env["ROCM_PATH"] = str(card.folder)
    assert "ROCm 6 or 7 is not installed" in refusal(card)


def test_without_a_card_the_real_runtime_says_so(card):
    if Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD card")
    card.env["ROCM_PATH"] = os.environ["ROCM"]
    assert "sees no card" in refusal(card)


def test_the_code_that_rocm_6_0_gives_without_a_card_means_the_same(card):
    card.fail("hipInit", code=INVALID_DEVICE)
    assert "sees no card" in refusal(card)


@pytest.mark.parametrize(("device", "target"), [("hip", "gfx908"), ("auto", "gfx1030")])
def test_an_unknown_target_is_named_beside_the_known_ones(card, device, target):
    card.env["STAND_IN_TARGET"] = target
    assert f"{target}, an unknown target: the worker runs on gfx1100" in refusal(card, device)


@pytest.mark.parametrize("target", ["gfx950", "gfx1152", "gfx1153"])
def test_a_later_member_of_a_known_family_is_taken(card, target):
    card.env["STAND_IN_TARGET"] = target
    code, page = card.uopd("doctor", "--device", "hip", "driver")
    assert code == 0 and f"stand-in 0 ({target})" in page, page


@pytest.mark.parametrize("number", ["2", "-1", "first"])
def test_a_card_that_is_not_there_is_refused(card, number):
    assert f'there is no card "{number}": they are 0 to 1' in refusal(card, f"hip:{number}")


@pytest.mark.parametrize(("target", "driver"), [("gfx1100", "hip"), ("", "cpu")])
def test_auto_takes_the_card_if_there_is_one(card, target, driver):
    card.env["STAND_IN_TARGET"] = target
    assert card.serve(device="auto").status()["driver"] == driver


@pytest.mark.parametrize(
    ("targets", "chosen"),
    [
        ("gfx1036,gfx1100", 1),
        ("gfx1103,gfx1100", 1),
        ("gfx1100,gfx1036", 0),
        ("gfx1103,gfx1030", 0),
        ("gfx1150,gfx1151", 0),
    ],
)
@pytest.mark.parametrize("device", ["auto", "hip"])
def test_the_card_is_the_first_known_one_with_integrated_ones_last(card, device, targets, chosen):
    card.env["STAND_IN_TARGET"] = targets
    code, page = card.uopd("doctor", "--device", device, "driver")
    assert code == 0 and f"stand-in {chosen} ({targets.split(',')[chosen]})" in page, page


def test_the_figures_are_the_cards_own(card):
    figures = card.serve().status()["figures"]
    assert figures["memory_bytes_per_second"] == 960e9 and figures["cycles_per_second"] == 2.5e9
    assert (figures["units"], figures["cache_bytes"]) == (4, 6 << 20)
    assert ["rdna3", "f16", "f32"] in figures["matrix_forms"]


def test_a_wait_has_its_familys_price(card):
    def wait_ns(target):
        card.env["STAND_IN_TARGET"] = target
        return card.serve().status()["figures"]["wait_ns"]

    assert 1000 < wait_ns("gfx1100") < wait_ns("gfx90a") < wait_ns("gfx942") == 13200


def test_memory_that_is_free_beyond_the_reported_total_counts(card):
    card.env["STAND_IN_TARGET"] = "gfx1151"
    assert "16.0 GiB" in card.uopd("doctor", "--device", "hip", "driver")[1]


def test_a_card_that_is_named_is_not_exchanged_for_a_better_one(card):
    card.env["STAND_IN_TARGET"] = "gfx1036,gfx1100"
    assert "card 0 is gfx1036, an unknown target" in refusal(card, "hip:0")


def test_the_properties_are_laid_out_as_in_bindings_made_from_the_headers(card):
    script = """if 1:
        import ctypes, os
        from tinygrad.runtime.autogen.hip import hipDeviceProp_tR0600 as Properties
        room = ctypes.create_string_buffer(4096)
        ctypes.CDLL(os.environ["STAND_IN"]).hipGetDevicePropertiesR0600(room, 0)
        print(len(room.raw.rstrip(bytes(1))) - ctypes.sizeof(Properties))
        print(Properties.from_buffer(room).gcnArchName)"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | card.env)
    assert printed.split() == [b"0", b"b'gfx1100'"]


def test_the_counters_rate_is_asked_by_the_number_in_those_bindings(card):
    script = """if 1:
        import ctypes, os
        from tinygrad.runtime.autogen.hip import hipDeviceAttributeWallClockRate as attribute
        rate = ctypes.c_int()
        ctypes.CDLL(os.environ["STAND_IN"]).hipDeviceGetAttribute(ctypes.byref(rate), attribute, 0)
        print(rate.value)"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | card.env)
    assert int(printed) == 100000


def test_the_stand_in_objects_to_a_call_that_would_block(card):
    card.serve().status()  # leaves a code object
    script = """if 1:
        import os, sys
        from ctypes import CDLL, byref, c_void_p, create_string_buffer, addressof
        hip = CDLL(os.environ["STAND_IN"])
        stream, module, kernel = (c_void_p() for _ in range(3))
        hip.hipStreamCreateWithPriority(byref(stream), 1, -1)
        hip.hipModuleLoadData(byref(module), open(sys.argv[1], "rb").read())
        hip.hipModuleGetFunction(byref(kernel), module, b"other")
        argument = create_string_buffer(4096)
        arguments = byref(c_void_p(addressof(argument)))
        hip.hipModuleLaunchKernel(kernel, *[1] * 7, stream, arguments, None)
        hip.hipFree(0)"""
    command = [sys.executable, "-c", script, next(card.folder.glob("*.co"))]
    done = subprocess.run(command, env=os.environ | card.env, capture_output=True, text=True)
    assert "stand-in: hipFree would wait for the running kernel" in done.stderr


def test_a_generation_that_fails_costs_at_most_one_program_its_code(card):
    with card.serve("compile").session() as session:
        view = upload(session, [0] * THREADS)
        calls = [Call(session.program_create(affine(THREADS, n)), 2, 1) for n in (2, 3, 5, 7)]
        card.fail("hipModuleLoadData")
        session.run(Batch(calls, [view] * 8, [Scalar(1)] * 4))
        session.synchronize()
        assert card.has_failed and session.status()["items"]["compiled"] >= len(calls) - 1


def test_memory_and_code_come_and_go_beside_a_busy_worker(card):
    daemon = card.serve("compile", device="hip:1")
    with daemon.session() as session:
        assert (session.device.name, session.device.architecture) == ("stand-in 1", "gfx1100")
        words = list(range(THREADS))
        view, program = upload(session, words), session.program_create(affine(THREADS, 3))
        session.buffer_destroy(session.buffer_create(BIG))
        session.run(one_call(program, [upload(session, words)] * 2, 7))
        while len(card.code_objects("worker")) < 2:
            assert download(session, view) == words
        session.synchronize()
        wait_until(lambda: "hipFree" in card.calls())
        assert download(session, view) == words
    assert card.calls().count("hipModuleUnload") == 1


def test_an_idle_worker_is_not_launched_again(card):
    daemon = card.serve("interpret")
    with daemon.session() as session:
        check_arithmetic(session, count=THREADS)
        wait_until(lambda: session.status()["parked"])
        launches = card.calls().count("hipModuleLaunchKernel")
        time.sleep(0.3)
        assert card.calls().count("hipModuleLaunchKernel") == launches


def test_running_out_of_memory_fails_only_that_request(card):
    with card.serve("interpret").session() as session:
        with pytest.raises(UopdError) as raised:
            session.buffer_create(session.device.memory)
        assert raised.value.status in (Status.NO_MEMORY, Status.LIMIT)
        card.fail("hipMalloc", code=OUT_OF_MEMORY)
        with suppress(UopdError):  # the pool may try again
            session.buffer_create(BIG)
        assert card.has_failed
        session.buffer_create(BIG)
        check_arithmetic(session, count=THREADS)


@pytest.mark.parametrize(
    ("code", "message"),
    [(ILLEGAL_ADDRESS, "device is lost.*hipErrorIllegalAddress"), (ABORT, "daemon")],
    ids=["as ROCm 7 reports it", "as ROCm 6 aborts"],
)
def test_after_a_fault_clients_are_told_and_the_service_is_back(card, code, message):
    daemon = card.serve("interpret")
    with daemon.session() as busy, daemon.session() as idle:
        start_endless(busy)
        card.fail("hipStreamQuery", code=code)
        for session in (busy, idle):
            with pytest.raises(UopdError, match=message):
                session.synchronize()
    with daemon.session() as session:
        check_arithmetic(session, count=THREADS)


def live_a_life(card):
    """Starts a daemon, has it compute, changes its generation, and stops it. Returns what went
    wrong: the daemon's log and the client's errors."""
    try:
        daemon = card.serve()
    except AssertionError as failure:  # it gave up before the harness saw it listen
        return str(failure)
    errors = []
    for _ in range(2):
        try:
            with daemon.session() as session:
                check_arithmetic(session, factor=5, count=THREADS)
                view = upload(session, [0] * THREADS)
                program = session.program_create(affine(THREADS, 3))
                session.run(one_call(program, [view, view], 7), timed=True)
            break
        except UopdError as error:
            errors.append(str(error))
    if "ready, on" in daemon.log():
        assert len(errors) < 2, "the service did not come back"
        daemon.stop()
    else:
        assert daemon.process.wait(30) == 1
        daemon.kill()
    assert "the server died" not in daemon.log()
    return "\n".join([daemon.log(), *errors])


@pytest.mark.timeout(300)
def test_each_call_may_fail_without_a_crash_a_leak_or_a_wrong_result(card, rocm, tmp_path_factory):
    live_a_life(card)
    counts = Counter(card.calls())
    # How often these are called depends on timing.
    counts.update({call: 1 - counts[call] for call in ("hipStreamQuery", "hipModuleLaunchKernel")})
    counts["hipSetDevice"] = counts["hipDeviceGetAttribute"] = 2
    # The pool tries again with less, and nothing can be done about a failed release.
    unreported = ("hipMalloc", "hipFree", "hipHostFree", "hipModuleUnload", "hipStreamDestroy")
    assert {"hipInit", "hipModuleLoadData", *unreported} < counts.keys()
    for call, count in counts.items():
        for nth in range(1, count + 1):
            with Card(rocm, tmp_path_factory.mktemp("card")) as failing:
                failing.fail(call, nth)
                story = live_a_life(failing)
                assert failing.has_failed, f"{call} {nth}"
                assert call in unreported or "hipErrorUnknown" in story, f"{call} {nth}: {story}"


def run_large_kernels(daemon, count):
    """Runs so many different ones, each once, as an eager script does."""
    words = 1 << 26
    with daemon.session() as session:
        view = View(session.buffer_create(4 * words), 0, 0, 4 * words)
        for factor in range(3, 3 + count):
            session.run(one_call(session.program_create(affine(words, factor)), [view, view], 7))
        session.synchronize()
        return session.status()


def test_a_kernel_too_large_to_interpret_is_launched_and_waits_for_no_generation(card):
    assert run_large_kernels(card.serve(), 5)["items"]["native"] == 5
    assert len(card.code_objects("worker")) == 1


def test_the_entries_of_a_resident_model_share_their_generations(card):
    daemon, path, names = card.serve(), card.folder / "model.json", "abcdefgh"
    ports = {"dtype": "u32", "shape": [THREADS]}
    both = {"inputs": [{"name": "x", **ports}], "outputs": [{"name": "out", **ports}]}
    call = {"views": ["out", "x"], "scalars": [7]}
    entries = [{"name": name, **both, "calls": [{"program": name, **call}]} for name in names]
    programs = {name: affine(THREADS, ord(name)).splitlines() for name in names}
    path.write_text(json.dumps({"uopd_batch": 3, "entries": entries, "programs": programs}))
    code, output = card.uopd("load", "model", path, "--socket", daemon.socket)
    assert code == 0, output
    assert len(card.code_objects("worker")) < len(names)
