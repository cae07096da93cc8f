"""Soaks a new daemon with clients that check every result, while others are killed or misbehave,
and resident models are swapped and unloaded. Some clients share runs and a pool that is too small
for them all; under root, every other one of those is another user.

It passes if no result is wrong, no client hangs, the server never restarts, and the daemon's
memory and descriptors return to where they began.

    make soak ARGS='--device cpu --clients 64 --seconds 600'
"""

from __future__ import annotations

import argparse
import copy
import grp
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import trials
from frozen import journal, models

import uopd
from scripts import private_daemon
from uopd.library import Arguments, Batch, Call, Scalar, Session, Status, UopdError, View

HANG_SECONDS = 60
QUIET_SECONDS = 3.2  # with no request at all, after which the daemon gives freed memory back
ALLOWED_GROWTH_KIB = 64 << 10  # the worker's rings become resident only as they are used
FACTORS = (3, 5, 7, 2654435761)
COUNTS = (32, 256, 4096)
# Resident ones, each with the axis along which calls gather.
MODELS = {"rows": "0", "sums": None, "journal": None}
STRANGER = 65534
VERSIONS = (2, 3)


def check_replays(session: Session, chance: random.Random) -> None:
    """Stores a chain of dependent calls, replays it, and follows it on the host."""
    count, factor, pairs = chance.choice(COUNTS), chance.choice(FACTORS), chance.randint(1, 4)
    words = [chance.getrandbits(32) for _ in range(count)]
    data, spare = trials.upload(session, words), trials.upload(session, [0] * count)
    affine = session.program_create(trials.affine(count, factor))
    mirror = session.program_create(trials.mirror(count))
    given = View(0, 0, 0, data.size)
    calls, views = [Call(affine, 2, 1), Call(mirror, 2)], [spare, given, given, spare]
    chain = Batch(calls * pairs, views * pairs, [Scalar(0, 1)] * pairs, 1, 1)
    batch = session.batch_create(chain)
    for _ in range(chance.randint(1, 4)):
        term = chance.randrange(1000)
        session.batch_run(batch, Arguments([data], [term]))
        for _ in range(pairs):
            mirrored = (words[i ^ (trials.THREADS - 1)] for i in range(count))
            words = [(word * factor + term) % trials.WORD for word in mirrored]
    if trials.download(session, data) != words:
        raise AssertionError(f"a wrong result from {pairs} pairs of calls on {count} words")
    session.batch_destroy(batch)
    for program, view in ((affine, data), (mirror, spare)):
        session.program_destroy(program)
        session.buffer_destroy(view.buffer)


def check_new_memory(session: Session, chance: random.Random) -> None:
    size = chance.randrange(1, 1 << chance.randint(4, 20))
    view, data = View(session.buffer_create(size), 0, 0, size), bytearray(size)
    session.read(view, data)
    if data != bytes(size):
        raise AssertionError(f"a new buffer of {size} bytes held old ones")
    session.write(view, b"\xa5" * size)
    session.buffer_destroy(view.buffer)


def check_one_call(session: Session, chance: random.Random) -> None:
    trials.check_arithmetic(session, chance.choice(FACTORS), chance.choice(COUNTS))


def check_failure(session: Session, chance: random.Random) -> None:
    """A cancelled batch or a failed access must give just that error."""
    expected = chance.choice([Status.CANCELLED, Status.FAULT])
    view = trials.upload(session, [0 if expected == Status.CANCELLED else 1 << 20, 0])
    text = trials.ENDLESS if expected == Status.CANCELLED else trials.SCATTER
    program = session.program_create(text)
    try:
        session.run(trials.one_call(program, [view]))
        if expected == Status.CANCELLED:
            session.cancel()
        session.synchronize()
        raise AssertionError(f"a batch that should end in {expected.name} succeeded")
    except UopdError as error:
        if error.status != expected:
            raise
    session.program_destroy(program)
    session.buffer_destroy(view.buffer)


CHECKS = [check_replays] * 8 + [check_one_call] * 6 + [check_new_memory] * 5 + [check_failure]


class Client:
    """A process that does `work`, and counts its rounds in shared memory."""

    processes = multiprocessing.get_context("fork")

    def __init__(self, work: Callable[[str, random.Random], Iterator[None]], path: str) -> None:
        self.rounds = self.processes.RawValue("q", 0)
        self.last_round = self.processes.RawValue("d", time.monotonic())
        seed = random.getrandbits(32)
        self.name = f"{work.__name__} (seed {seed})"
        rounds = work(path, random.Random(seed))
        self.process = self.processes.Process(target=self._count, args=(rounds,), daemon=True)
        self.process.start()

    def _count(self, rounds: Iterator[None]) -> None:
        for _ in rounds:
            self.rounds.value += 1
            self.last_round.value = time.monotonic()

    def check(self) -> float:
        """Returns how long its present round has taken."""
        if not self.process.is_alive():
            raise AssertionError(f"{self.name} failed")
        waited: float = time.monotonic() - self.last_round.value
        if waited > HANG_SECONDS:
            raise AssertionError(f"{self.name} has hung for {HANG_SECONDS} seconds")
        return waited

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def honest(path: str, chance: random.Random) -> Iterator[None]:
    while True:
        with Session(path) as session:
            for _ in range(chance.randint(1, 200)):
                chance.choice(CHECKS)(session, chance)
                yield


def doomed(path: str, chance: random.Random) -> Iterator[None]:
    """An honest client that is to be killed, perhaps with an endless batch on the device."""
    with Session(path) as other:
        if chance.random() < 0.2:
            trials.start_endless(other, chance.choice([trials.ENDLESS, trials.MANY_BLOCKS]))
        yield from honest(path, chance)


def attach(name: str, path: str) -> uopd.Frozen | None:
    try:
        return uopd.attach(name, path)
    except UopdError as error:
        if "no model is loaded" not in str(error):
            raise
    return None


class Writer:
    """A caller of the journal, which knows what each of its results must be."""

    def __init__(self, model: uopd.Frozen, user: int, chance: random.Random) -> None:
        self.model, self.user, self.chance = model, user, chance
        self.versions = [journal.Journal(factor) for factor in VERSIONS]  # those that it may be on

    def check(self, found: dict[str, Any], x: Any, at: int) -> None:
        results = [version.step(x, at) for version in self.versions]
        self.versions = [
            version
            for version, result in zip(self.versions, results, strict=True)
            if all(np.array_equal(found[name], result[name]) for name in result)
        ]
        if not self.versions:
            raise AssertionError(f"the journal gave {found} at {at}, and not one of {results}")

    def inputs(self) -> tuple[Any, int]:
        x = np.array([self.chance.randrange(1, 1000) for _ in range(journal.WIDTH)], np.int32)
        return x, self.chance.randrange(journal.LENGTH - 20)

    def call(self) -> None:
        x, at = self.inputs()
        self.check(self.model(x=x, at=at), x, at)

    def loop(self) -> None:
        x, first = self.inputs()
        for at, found in enumerate(
            journal.looped(self.model, self.chance.randint(1, 20), x, first), first
        ):
            self.check(found, x, at)
            x = found["next"]

    def fork(self) -> None:
        """One of the two goes on, once the other has taken a step of its own."""
        with trials.as_user(self.user):
            other = Writer(self.model.fork(), self.user, self.chance)
        other.versions = copy.deepcopy(self.versions)
        if self.chance.random() < 0.5:
            self.model, other.model = other.model, self.model
        other.call()

    def reset(self) -> None:
        self.model.reset()
        self.versions = [journal.Journal(factor) for factor in VERSIONS]

    def abandon(self) -> None:
        """Leaves a loop whose device is ahead, after which only a reset tells what its state is."""
        x, at = self.inputs()
        rounds = self.model.loop(inputs={"x": x, "at": at})
        try:
            self.check(next(rounds), x, at)
        finally:
            rounds.close()
            self.reset()


def pooled(path: str, chance: random.Random) -> Iterator[None]:
    """A full pool must refuse a step and leave the state as it was."""
    actions = [Writer.call, Writer.loop] * 6 + [Writer.fork, Writer.reset, Writer.abandon]
    user = STRANGER if os.geteuid() == 0 and chance.random() < 0.5 else os.geteuid()
    attach("journal", path)  # which imports all that it needs, while that can be read
    while True:
        with trials.as_user(user):
            model = attach("journal", path)
        if not model:
            yield
            continue
        writer = Writer(model, user, chance)
        for _ in range(chance.randint(1, 50)):
            try:
                chance.choice(actions)(writer)
            except UopdError as error:
                if "is full" not in str(error):
                    raise
            yield


def attached(path: str, chance: random.Random) -> Iterator[None]:
    """Each result is that of some version of the model, on this client's own inputs and state."""
    while True:
        name, total = chance.choice(["rows", "sums"]), 0
        if not (model := attach(name, path)):
            yield
            continue
        for _ in range(chance.randint(1, 50)):
            x = np.array([[chance.randrange(1000) for _ in range(4)]], np.int32)
            if name == "sums" and chance.random() < 0.1:
                model.reset()
                total = 0
            found = model(x=x)
            if not any(np.array_equal(found, total + x * factor) for factor in VERSIONS):
                raise AssertionError(f"{name} gave {found} for {x}, with a total of {total}")
            total = found if name == "sums" else 0
            yield


def publisher(path: str, chance: random.Random) -> Iterator[None]:
    warnings.filterwarnings("ignore", ".*until they reset")
    while True:
        name, version = chance.choice(list(MODELS)), chance.choice(VERSIONS)
        file = Path(path).with_name(f"{name}{version}.json")
        uopd.publish(name, file, share=True, together=MODELS[name], socket=path)
        if chance.random() < 0.2:
            unload(name, path)
        time.sleep(0.02)
        yield


def unload(name: str, path: str) -> None:
    try:
        uopd.unload(name, path)
    except UopdError as error:
        if "no model is loaded" not in str(error):
            raise


def unruly(path: str, chance: random.Random) -> Iterator[None]:
    while True:
        trials.misbehave(path, chance.choice(trials.MISBEHAVIOURS), chance.getrandbits(32))
        time.sleep(0.02)
        yield


KINDS = honest, pooled, honest, attached, pooled


def soak(path: str, client_count: int, seconds: float) -> str:
    """Returns a summary, or raises an AssertionError."""
    checkers = [Client(KINDS[n % len(KINDS)], path) for n in range(client_count)]
    vandals = [Client(work, path) for work in (unruly, unruly, publisher)]
    victim, kills, longest = Client(doomed, path), 0, 0.0
    try:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0.01, 0.5))
            longest = max(longest, *(client.check() for client in (*checkers, *vandals, victim)))
            victim.kill()
            victim, kills = (
                Client(random.choice([doomed, attached, pooled, publisher]), path),
                kills + 1,
            )
        victim.kill()
        # A client that hung just before the end must not pass for a slow one.
        for client in checkers:
            while client.last_round.value < deadline:
                client.check()
                time.sleep(0.01)
    finally:
        for client in (*checkers, *vandals, victim):
            client.kill()
    with Session(path) as session:  # a killed publisher's last request may still be on its way
        trials.eventually(lambda: session.status()["clients"] <= 1, HANG_SECONDS)
    for name in MODELS:
        unload(name, path)
    checked, bad = (sum(client.rounds.value for client in group) for group in (checkers, vandals))
    return (
        f"{client_count} clients checked {checked} results in {seconds:g} s, beside {kills} killed "
        f"and {bad} unruly sessions or swaps; the slowest round seen took {longest:.2f} s"
    )


def settle(monitor: Session) -> tuple[dict[str, Any], trials.Footprint]:
    """Waits until the daemon has let go of every other client, and measures it."""

    def is_quiet() -> bool:
        time.sleep(QUIET_SECONDS)
        status = monitor.status()
        busy = status["clients"] or status["bytes_reserved"] or status["compiling"]
        return status["parked"] and not busy

    if not trials.eventually(is_quiet, HANG_SECONDS):
        raise AssertionError(f"the daemon did not come to rest: {monitor.status()}")
    status = monitor.status()
    return status, trials.footprint(status["pid"])


def save_journal(path: str, version: int, client_count: int) -> None:
    """Its pool has room for most of its callers, and for half of the positions that they reach."""
    callers = max(client_count * KINDS.count(pooled) // len(KINDS), 2)
    sizes = version, 16, callers, callers * journal.LENGTH // 2
    file = Path(path).with_name(f"journal{version}.json")
    command = [sys.executable, "-m", journal.__name__, file, *map(str, sizes)]
    environment = {"DEV": "UOPD", "UOPD_SOCKET": path, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, env=os.environ | environment | {"UOPD_WITHOUT": "cache"}, check=True)


def run(path: str, client_count: int, seconds: float) -> None:
    for version in VERSIONS:
        models.rows(Path(path).with_name(f"rows{version}.json"), version)
        models.running_sum(Path(path).with_name(f"sums{version}.json"), version)
        save_journal(path, version, client_count)
    # This session lasts throughout, so it fails if the server is ever replaced.
    with Session(path) as monitor:
        # Drivers open files and fill caches on first use, so the start is after a short soak.
        soak(path, client_count, seconds / 10)
        _, before = settle(monitor)
        print(f"{monitor.device.name}: {soak(path, client_count, seconds)}")
        status, after = settle(monitor)
    print(f"items: {status['items']}; {status['launches']} launches, {status['compiles']} compiles")
    print(f"{status['calls_run_together']} calls ran together")
    kibibytes = before.resident_bytes >> 10, after.resident_bytes >> 10
    for name, old, new, slack in (
        ("descriptors", before.descriptors, after.descriptors, 0),
        ("shared mappings", before.links, after.links, 0),
        ("resident KiB", *kibibytes, ALLOWED_GROWTH_KIB),
    ):
        print(f"{name}: {old} before, {new} after")
        if new > old + slack:
            raise AssertionError(f"the daemon's {name} grew")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=64, help="that check results (default: 64)")
    parser.add_argument("--seconds", type=float, default=600, help="(default: 600)")
    parser.add_argument("--seed", type=int, help="for the clients' choices, not for their timing")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    random.seed(options.seed)
    try:
        with tempfile.TemporaryDirectory(prefix="uopd-soak-") as folder:
            environment = {**os.environ, "XDG_CACHE_HOME": folder}
            if os.geteuid() == 0:
                Path(folder).chmod(0o755)
                options.serve += f" --group={grp.getgrgid(os.getegid()).gr_name}"
            with private_daemon.serve(options, Path(folder), environment) as path:
                run(path, options.clients, options.seconds)
    except (AssertionError, UopdError) as error:
        sys.exit(f"soak failed: {error}")
    print("soak passed")


if __name__ == "__main__":
    main()
