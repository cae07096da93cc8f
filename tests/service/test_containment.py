"""A bad client harms only itself."""

import contextlib
import os
import resource
import socket
import struct
import subprocess
import sys
import threading
import time

import pytest
import trials
from harness import ROOT
from trials import RawClient, Request, eventually, footprint, frame

from uopd.library import Arguments, Batch, Call, Scalar, Status, UopdError, View

MIB = 1 << 20


@pytest.fixture
def bystander(daemon):
    """A session that must come through the test unharmed, after which nothing may be left over."""
    with daemon.session() as session:
        words = list(range(1024))
        kept = trials.upload(session, words)
        trials.check_arithmetic(session)
        assert eventually(lambda: not session.status()["clients"])
        before = session.status()
        held = footprint(before["pid"])
        yield session
        trials.check_arithmetic(session)
        assert trials.download(session, kept) == words
        assert eventually(lambda: not session.status()["clients"])
        assert eventually(lambda: session.status()["bytes_in_use"] <= before["bytes_in_use"])
        assert eventually(lambda: footprint(before["pid"]).descriptors <= held.descriptors)
        assert eventually(lambda: footprint(before["pid"]).links == held.links)


def slowest_of_ten_checks(session):
    times = []
    for _ in range(10):
        start = time.monotonic()
        trials.check_arithmetic(session)
        times.append(time.monotonic() - start)
    return max(times)


@pytest.mark.parametrize("how", trials.MISBEHAVIOURS, ids=lambda how: how.__name__)
def test_misbehaviour_harms_no_other_session(daemon, bystander, how):
    for seed in range(20):
        trials.misbehave(daemon.socket, how, seed)
        trials.check_arithmetic(bystander)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        frame(Request.STATUS),
        frame(Request.HELLO, b"not uopd"),
        trials.HEADER.pack(0xFFFFFFFF, Request.HELLO, 1, 1),
    ],
    ids=["another protocol", "no greeting", "wrong magic", "huge frame"],
)
def test_a_malformed_opening_is_answered_with_its_cause(daemon, bystander, data):
    with RawClient(daemon.socket) as client:
        client.socket.sendall(data)
        kind, body = client.receive()
    assert kind == trials.ERROR and len(body[4:].split()) > 2


def test_a_killed_client_takes_its_memory_and_its_endless_batch_along(daemon, bystander, spawn):
    source = """if True:
        import trials, uopd
        session = uopd.Session()
        session.buffer_create(64 << 20)
        trials.start_endless(session)
        print(flush=True)
        session.synchronize()"""
    command = [sys.executable, "-c", source]
    client = spawn(command, env=daemon.env, cwd=ROOT / "tests", stdout=subprocess.PIPE)
    client.stdout.readline()
    assert bystander.status()["bytes_in_use"] >= 64 * MIB
    client.kill()
    assert eventually(lambda: bystander.status()["parked"])


def test_a_client_that_stops_reading_costs_bounded_memory(daemon, bystander):
    server = bystander.status()["pid"]
    before = footprint(server)
    with RawClient(daemon.socket) as client:
        client.greet()
        client.ask(Request.BUFFER_CREATE, struct.pack("<QQ", 1, MIB))
        read = frame(Request.READ, bytes(View(1, 0, 0, MIB // 4)))
        assert client.send_until_stuck(read * 100, most=64 * MIB) < 64 * MIB
        stuck = footprint(server)
        time.sleep(0.5)
        assert footprint(server).cpu_seconds - stuck.cpu_seconds < 0.25
        assert stuck.resident_bytes - before.resident_bytes < 128 * MIB
        assert slowest_of_ten_checks(bystander) < 1


@pytest.mark.parametrize("request_kind", [Request.SYNCHRONIZE, Request.STATUS, Request.CANCEL])
def test_a_flood_starves_no_one(daemon, bystander, request_kind):
    with RawClient(daemon.socket) as client:
        client.greet()
        flood = frame(request_kind, answer=False) * 4096
        sender = threading.Thread(target=client.send_until_stuck, args=(flood, 1 << 40, 5))
        sender.start()
        try:
            assert slowest_of_ten_checks(bystander) < 1
        finally:
            client.socket.shutdown(socket.SHUT_RDWR)
            sender.join()


def test_a_flood_of_costly_requests_delays_others_by_about_one_of_them(daemon, bystander):
    """Each replay is a few bytes long, and fails only at the last call of a long batch."""
    with daemon.session() as flooder:
        view, count = trials.upload(flooder, [0] * 32), 200_000
        calls = [Call(flooder.program_create(trials.affine(32, 1)), 2, 1)] * count
        scalars = [Scalar(0, 1)] * (count - 1) + [Scalar(0, 2)]
        batch = flooder.batch_create(Batch(calls, [view] * 2 * count, scalars, variable_count=2))

        def flood(times):
            for i in range(times):
                with contextlib.suppress(UopdError):
                    flooder.batch_run(batch, Arguments([], [i, -1]))

        def seconds_to_fail(times):
            start = time.monotonic()
            flood(times)
            with pytest.raises(UopdError):
                flooder.batch_run(batch, Arguments([], [0, -1]), timed=True)
            return time.monotonic() - start

        seconds_to_fail(0)
        one = seconds_to_fail(9) / 10
        flood(100)
        start = time.monotonic()
        for _ in range(3):
            bystander.status()
        assert time.monotonic() - start < 30 * one + 0.05


def test_shared_memory_cannot_be_shrunk_under_the_daemon(daemon, bystander):
    with RawClient(daemon.socket) as client, client.share(), pytest.raises(PermissionError):
        os.ftruncate(client.descriptors[0], 0)


def test_a_gigabyte_sent_before_any_read_does_not_deadlock(start_daemon):
    with start_daemon("cpu", "auto", "--workgroups=1").session() as session:
        view = View(session.buffer_create(4 * MIB), 0, 0, 4 * MIB)
        data, missing = bytes(range(256)) * (view.size // 256), View(9999, 0, 0, 4)
        for _ in range(256):
            session.write(view, data)
        for _ in range(50_000):  # each earns a reply, which together overfill any buffer
            session.write(missing, data)
        with pytest.raises(UopdError, match="9999"):
            session.synchronize()
        result = bytearray(view.size)
        session.read(view, result)
        assert result == data


def test_anothers_numbers_name_nothing(daemon, bystander):
    view = trials.upload(bystander, [5] * 32)
    program = bystander.program_create(trials.affine(32, 2))
    batch = bystander.batch_create(trials.one_call(program, [view, view], 0))
    attempts = [
        lambda other: trials.download(other, view),
        lambda other: other.write(view, bytes(view.size)),
        lambda other: other.run(trials.one_call(program, [view, view], 0)),
        lambda other: other.batch_run(batch, Arguments()),
        lambda other: other.buffer_destroy(view.buffer),
    ]
    for attempt in attempts:
        with daemon.session() as other, pytest.raises(UopdError) as caught:
            attempt(other)
            other.synchronize()
        assert caught.value.status == Status.INVALID
    bystander.batch_run(batch, Arguments())
    assert trials.download(bystander, view) == [10] * 32
    bystander.batch_destroy(batch)
    bystander.buffer_destroy(view.buffer)


@pytest.mark.parametrize("size", [4, 1000, 4096, 300_000, 8 * MIB])
def test_new_buffers_never_hold_anothers_bytes(daemon, size):
    with daemon.session() as reader:
        for _ in range(3):
            with daemon.session() as writer:
                for _ in range(4):
                    writer.write(View(writer.buffer_create(size), 0, 0, size), b"\xff" * size)
                writer.synchronize()
            assert eventually(lambda: not reader.status()["clients"])
            for _ in range(4):
                data = bytearray(b"\x01" * size)
                reader.read(View(reader.buffer_create(size), 0, 0, size), data)
                assert data == bytes(size)


def test_running_out_of_memory_fails_only_the_one_who_asked(daemon, bystander):
    with daemon.session() as greedy:
        for size in (2 * greedy.device.memory, 1 << 62, (1 << 64) - 1):
            with pytest.raises(UopdError, match="memory") as caught:
                greedy.buffer_create(size)
            assert caught.value.status in (Status.NO_MEMORY, Status.LIMIT)
        trials.check_arithmetic(greedy)


def test_tinygrad_frees_its_cache_and_tries_again(start_daemon):
    start_daemon("cpu", "auto", "--limit", "memory=48M").run("""
        from tinygrad import Tensor
        for mebibytes in (30, 31, 32):  # each stays in tinygrad's cache, and no two fit together
            tensor = Tensor.full((mebibytes << 18,), 2.0).contiguous().realize()
            assert tensor[-1].item() == 2
            del tensor
    """)


@pytest.mark.parametrize("device", ["cpu", "cpu:gpu"])
@pytest.mark.parametrize("tier", ["interpret", "compile"])
def test_long_batches_on_every_workgroup_leave_room_and_can_be_cancelled(
    start_daemon, device, tier
):
    daemon = start_daemon(device, tier, "--workgroups", "2")
    with contextlib.ExitStack() as stack:
        other, *hogs = (stack.enter_context(daemon.session()) for _ in range(4))
        for hog in hogs:
            trials.start_endless(hog, trials.MANY_BLOCKS)
        trials.check_arithmetic(other)
        assert slowest_of_ten_checks(other) < 2
        for hog in hogs:
            with pytest.raises(UopdError) as caught:
                hog.cancel()
                hog.synchronize()
            assert caught.value.status == Status.CANCELLED
            trials.check_arithmetic(hog)


def test_a_daemon_out_of_descriptors_keeps_its_sessions_and_recovers(daemon, bystander):
    server = bystander.status()["pid"]
    room = footprint(server).descriptors + 8
    resource.prlimit(server, resource.RLIMIT_NOFILE, (room, room))
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(RawClient(daemon.socket))
        time.sleep(0.1)
        full = footprint(server)
        time.sleep(0.5)
        assert footprint(server).cpu_seconds - full.cpu_seconds < 0.25
        trials.check_arithmetic(bystander)
    assert eventually(lambda: not bystander.status()["clients"])
    with daemon.session() as latecomer:
        trials.check_arithmetic(latecomer)
