"""Limits hold for a user's sessions together, and refuse only the request that passes one."""

import contextlib
import grp
import json
import os
import subprocess
import time

import pytest
import trials
from harness import BINARY
from trials import eventually

from uopd.library import Batch, Call, Scalar, Status, UopdError

MIB = 1 << 20
STRANGER = 65534


@pytest.fixture
def limited(start_daemon):
    def start(limit, device="cpu", tier="auto"):
        return start_daemon(device, tier, "--limit", limit)

    return start


@contextlib.contextmanager
def refused(word, statuses=(Status.LIMIT, Status.NO_MEMORY)):
    with pytest.raises(UopdError, match=word) as caught:
        yield
    assert caught.value.status in statuses


def test_memory_is_counted_over_sessions_and_returned_when_freed(limited):
    daemon = limited("memory=8M")
    with daemon.session() as first, daemon.session() as second:
        buffer = first.buffer_create(6 * MIB)
        with refused("limit"):
            second.buffer_create(4 * MIB)
        first.buffer_destroy(buffer)
        first.synchronize()
        second.buffer_create(4 * MIB)


def test_memory_is_counted_as_the_pool_rounds_it(limited):
    with limited("memory=64K").session() as session, refused("limit"):
        for _ in range(4096):
            session.buffer_create(1)


def test_programs_are_counted(limited):
    with limited("programs=3").session() as session:
        programs = [session.program_create(trials.affine(32, factor)) for factor in range(3)]
        with refused("programs"):
            session.program_create(trials.affine(32, 9))
        session.program_destroy(programs[0])
        trials.check_arithmetic(session)


def test_stored_batches_count_as_host_memory(limited):
    with limited("host_memory=4M").session() as session:
        view, program = (
            trials.upload(session, [0] * 32),
            session.program_create(trials.affine(32, 1)),
        )
        batch = Batch([Call(program, 2, 1)] * 1000, [view] * 2000, [Scalar(1)] * 1000)
        stored = []
        with refused("memory"):
            while len(stored) < 1000:
                stored.append(session.batch_create(batch))
                session.synchronize()
        session.batch_destroy(stored[0])
        session.batch_create(batch)
        session.synchronize()


def test_sessions_are_counted(limited):
    daemon = limited("sessions=2")
    with daemon.session() as first:
        assert eventually(lambda: not first.status()["clients"])
        with daemon.session(), refused("sessions", [Status.LIMIT, Status.DISCONNECTED]):
            daemon.session()
        assert eventually(lambda: not first.status()["clients"])
        trials.check_arithmetic(daemon.session())


def test_status_answers_at_the_limit_of_sessions(limited):
    daemon = limited("sessions=1")
    command = [BINARY, "status", "--json", "--socket", daemon.socket]
    assert eventually(lambda: not json.loads(subprocess.check_output(command))["clients"])
    held = []

    def connects():  # the daemon may not yet know that the command has left
        with contextlib.suppress(UopdError):
            held.append(daemon.session())
        return held

    assert eventually(connects)
    with held[0]:
        assert json.loads(subprocess.check_output(command))["clients"] == 1


def test_a_short_queue_slows_a_client_and_loses_nothing(limited):
    with limited("queued=1").session() as session:
        view = trials.upload(session, [0] * 32)
        count = trials.one_call(session.program_create(trials.affine(32, 1)), [view, view], 1)
        for _ in range(500):
            session.run(count)
        assert trials.download(session, view) == [500] * 32


@pytest.mark.parametrize(("device", "tier"), [("cpu", "compile"), ("cpu:gpu", "interpret")])
def test_a_batch_that_never_ends_fails_and_the_next_one_runs(limited, device, tier):
    with limited("run_seconds=1", device, tier).session() as session:
        start = time.monotonic()
        trials.start_endless(session)
        with refused("limit", [Status.CANCELLED]):
            session.synchronize()
        assert 1 <= time.monotonic() - start < 10
        trials.check_arithmetic(session)


def test_flags_override_the_files_default_and_a_users_entry_overrides_both(start_daemon, folder):
    limits = {"default": {"memory": "1M", "programs": 1}, "users": {os.geteuid(): {"programs": 2}}}
    (folder / "limits.json").write_text(json.dumps(limits))
    flags = ["--limit=memory=4MiB", "--limit=programs=9", f"--limits-file={folder}/limits.json"]
    with start_daemon("cpu", "auto", *flags).session() as session:
        session.buffer_create(3 * MIB)
        with refused("limit"):
            session.buffer_create(3 * MIB)
        session.program_create(trials.ENDLESS)
        session.program_create(trials.SCATTER)
        with refused("programs"):
            session.program_create(trials.mirror(32))


def test_a_limits_file_may_start_with_a_byte_order_mark(start_daemon, folder):
    (folder / "limits.json").write_text('{"default": {"memory": "1M"}}', encoding="utf-8-sig")
    daemon = start_daemon("cpu", "auto", f"--limits-file={folder}/limits.json")
    with daemon.session() as session, refused("limit"):
        session.buffer_create(2 * MIB)


@pytest.fixture
def two_users(start_daemon, folder):
    """Starts a daemon with the given limits for a stranger; returns it, our session, theirs."""
    if os.geteuid() != 0:
        pytest.skip("only root can connect as a second user")

    def start(limits, *flags):
        (folder / "limits.json").write_text(json.dumps({"users": {STRANGER: limits}}))
        group = grp.getgrgid(os.getegid()).gr_name
        flags += (f"--group={group}", f"--limits-file={folder}/limits.json")
        daemon = start_daemon("cpu", "interpret", *flags)
        daemon.folder.chmod(0o755)
        ours = daemon.session()
        os.seteuid(STRANGER)
        try:
            return daemon, ours, daemon.session()
        finally:
            os.seteuid(0)

    return start


def test_one_users_limit_leaves_another_free(two_users):
    _, ours, theirs = two_users({"memory": "1M"})
    ours.buffer_create(8 * MIB)
    theirs.buffer_create(MIB // 2)
    with refused("limit"):
        theirs.buffer_create(MIB)


def test_one_users_long_batches_cannot_take_every_queue(two_users):
    daemon, _, theirs = two_users({})
    with contextlib.ExitStack() as stack:
        hogs = [stack.enter_context(daemon.session()) for _ in range(40)]
        batches = [
            trials.one_call(hog.program_create(trials.MANY_BLOCKS), [trials.upload(hog, [0])])
            for hog in hogs
        ]
        for hog, batch in zip(hogs, batches, strict=True):
            hog.run(batch)
        time.sleep(0.2)
        start = time.monotonic()
        trials.check_arithmetic(theirs)
        assert time.monotonic() - start < 5


def test_priority_sets_each_users_share_of_a_busy_worker(two_users):
    _, ours, theirs = two_users({"priority": 1}, "--limit=priority=16", "--workgroups=1")
    views = [trials.start_endless(session, trials.MANY_BLOCKS) for session in (ours, theirs)]
    time.sleep(1)
    for session in (ours, theirs):
        with pytest.raises(UopdError):
            session.cancel()
            session.synchronize()
    our_count, their_count = (
        trials.download(*pair)[0] for pair in zip((ours, theirs), views, strict=True)
    )
    assert 3 * their_count < our_count < 64 * their_count
