"""Callers of a resident model whose state lies in a pool: its pages, shared runs and forks."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from company import in_one_run, model_status, paused
from frozen import journal, models
from frozen.batches import command
from frozen.journal import LENGTH, PAGE, WIDTH, Journal, looped
from harness import ANY_KIND
from numpy.testing import assert_equal
from tinygrad.helpers import Context, Target
from trials import eventually

import uopd

X = np.arange(1, 1 + WIDTH, dtype=np.int32)
PAGES, CLIENTS = 24, 12


@pytest.fixture(scope="module")
def saved(devices, tmp_path_factory):
    path = tmp_path_factory.mktemp("journal") / "journal.json"
    with Context(DEV=Target(device=devices[ANY_KIND])):
        journal.frozen().together(8, clients=CLIENTS, positions=PAGES * PAGE).save(path)
    return path


@pytest.fixture
def attach(daemon, saved):
    command(daemon, "load", "journal", saved)
    return lambda: uopd.attach("journal", daemon.socket)


def in_use(daemon):
    status = model_status(daemon.session(), "journal")
    return status["slots_in_use"], status["pages_in_use"]


# ---- Pages ----


def test_state_takes_pages_as_it_is_reached_and_gives_them_back(daemon, attach):
    first, second = attach(), attach()
    assert in_use(daemon) == (0, 0)
    for at, pages in (0, 1), (63, 1), (64, 2), (LENGTH - 1, 4), (5, 4):
        first(x=X, at=at)
        assert in_use(daemon) == (1, pages)
    second(x=X, at=0)
    first.reset()
    assert in_use(daemon) == (1, 1)
    del second
    assert eventually(lambda: in_use(daemon) == (0, 0))


def test_a_page_or_a_slot_shows_nothing_of_its_last_holder(attach):
    for x in X, 7 * X:
        model, expected = attach(), Journal()
        assert_equal(model(x=x, at=LENGTH - 1), expected.step(x, LENGTH - 1))
        assert_equal(list(looped(model, 200, x, 0)), list(expected.rounds(200, x, 0)))
        model.reset()


def test_a_caller_that_finds_no_page_is_told_and_keeps_its_state(attach):
    (model, *others), expected = (attach() for _ in range(7)), Journal()
    assert_equal(model(x=X, at=3), expected.step(X, 3))
    for other, at in zip(others, [LENGTH - 1] * 5 + [2 * PAGE], strict=True):
        other(x=X, at=at)
    with pytest.raises(uopd.UopdError, match="is full: 0 of its 24 pages are free") as refusal:
        model(x=X, at=PAGE)
    assert refusal.value.status == uopd.Status.NO_MEMORY
    rounds = looped(model, 9, X, PAGE - 2)
    assert_equal([next(rounds), next(rounds)], list(expected.rounds(2, X, PAGE - 2)))
    with pytest.raises(uopd.UopdError, match=r"round 2: .* is full"):
        next(rounds)
    with pytest.raises(uopd.UopdError, match="is full"):
        model.fork()
    assert model.state["steps"] == 3
    others[0].reset()
    assert_equal(model(x=X, at=PAGE), expected.step(X, PAGE))


def test_a_caller_that_finds_no_slot_is_told(attach):
    *others, last = (attach() for _ in range(CLIENTS + 1))
    for other in others:
        other(x=X, at=0)
    with pytest.raises(uopd.UopdError, match="its pool is full, with 12 clients"):
        last(x=X, at=0)
    others[0].reset()
    assert_equal(last(x=X, at=0), Journal().step(X, 0))


def test_a_paged_array_reads_writes_and_saves_as_a_whole_one(daemon, attach, tmp_path):
    model, other = attach(), attach()
    name, history = journal.history_name(model), np.zeros((2, LENGTH, WIDTH), np.int32)
    history[:, 100] = model(x=X, at=100)["total"]
    assert_equal(model.state[name], history.ravel())
    other.state[name] = history.ravel()
    assert in_use(daemon) == (2, 4), "zeros need no pages"
    history = np.arange(history.size, dtype=np.int32).reshape(history.shape)
    other.state[name] = history.ravel()
    assert_equal(other.state[name], history.ravel())
    assert_equal(other(x=0 * X, at=200)["total"], history[1, :200].sum(0))
    other.save(tmp_path / "state.safetensors")
    assert models.read_weights(tmp_path / "state.safetensors")[name][8:16] == [*range(8, 16)]


def test_zeros_take_no_room_in_the_file_until_they_change(daemon, saved, tmp_path):
    model = uopd.load(saved, daemon.socket)
    name = journal.history_name(model)
    assert name not in models.read_weights(saved.with_suffix(".safetensors"))
    expected = Journal()
    for at in 3, 70, LENGTH - 1:
        assert_equal(model(x=X + at, at=at), expected.step(X + at, at))
    model.save(tmp_path / "used.json")
    command(daemon, "load", "used", tmp_path / "used.json")
    resumed = uopd.attach("used", daemon.socket)
    assert_equal(resumed.state[name], np.tile(expected.history.ravel(), 2))
    for at in 2, LENGTH - 2:
        assert_equal(resumed(x=X, at=at), expected.step(X, at))
    assert_equal(resumed.state[name], np.tile(expected.history.ravel(), 2))


# ---- Shared runs ----


def test_calls_at_different_positions_share_a_run(daemon, attach):
    callers = [{"x": X * n, "at": at} for n, at in enumerate((0, 200, 64, 63, 7))]
    found = in_one_run("journal", daemon.socket, callers)
    assert_equal(found, [Journal().step(**each) for each in callers])


def test_loops_join_and_leave_between_rounds(daemon, attach):
    def loop(number):
        x, count, start = X + number, 30 + 9 * number, 5 * number
        found = list(looped(clients[number], count, x, start))
        assert_equal(found, list(Journal().rounds(count, x, start)))

    clients = [attach() for _ in range(10)]
    with ThreadPoolExecutor(len(clients)) as pool:
        with paused(daemon.status()["pid"]):
            loops = [pool.submit(loop, number) for number in range(len(clients))]
        for each in loops:
            each.result()
    assert model_status(daemon.session(), "journal")["rows_a_run"] > 2
    assert b"/24" in command(daemon, "models").stdout
    metrics = command(daemon, "status", "--prometheus").stdout.decode()
    assert f'uopd_model_pages_in_use{{model="journal"}} {in_use(daemon)[1]}\n' in metrics


ENDLESS_LOOP = """
import uopd, sys
rounds = uopd.attach("journal").loop(inputs={"x": [1] * 8, "at": 100})
print(next(rounds)["steps"], flush=True)
if sys.argv[1] == "reads":
    for _ in rounds: pass
input()
"""


def test_a_caller_that_stalls_cancels_or_dies_touches_no_other(daemon, attach):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": daemon.env}
    command_line = [sys.executable, "-c", ENDLESS_LOOP]
    with (
        subprocess.Popen([*command_line, "reads"], **pipes) as reader,
        subprocess.Popen([*command_line, "stalls"], **pipes) as staller,
    ):
        try:
            reader.stdout.readline(), staller.stdout.readline()
            model, quitter, expected = attach(), attach(), Journal()
            for turn in range(6):
                next(rounds := quitter.loop(inputs={"x": X, "at": 9}))
                assert_equal(list(looped(model, 40, X, 0)), list(expected.rounds(40, X, 0)))
                rounds.close()
                if turn == 3:
                    reader.kill()
        finally:
            reader.kill(), staller.kill()
    assert model.state["steps"] == 240 and quitter.state["steps"] >= 6
    assert eventually(lambda: in_use(daemon) == (2, 2))


def test_clients_of_a_model_that_was_swapped_still_run_together(daemon, attach, saved):
    clients = [attach() for _ in range(4)]
    command(daemon, "load", "journal", saved)
    before = daemon.status()["calls_run_together"]
    with ThreadPoolExecutor(len(clients)) as pool, paused(daemon.status()["pid"]):
        loops = [pool.submit(lambda each=each: list(looped(each, 99, X, 0))) for each in clients]
    for each in loops:
        assert_equal(each.result(), list(Journal().rounds(99, X, 0)))
    assert daemon.status()["calls_run_together"] > before


@pytest.mark.harmful
def test_a_shared_run_that_fails_is_not_applied_again(daemon, saved, tmp_path):
    faulty = copy.deepcopy(json.loads(saved.read_text()))
    section = faulty["together"]
    section["programs"]["fault"] = models.multiply_add(1)
    for entry in section["entries"][1:]:
        entry["calls"].append({"program": "fault", "views": [["x", 0, 4]] * 4})
    (tmp_path / saved.name).write_text(json.dumps(faulty))
    weights = saved.with_suffix(".safetensors")
    (tmp_path / weights.name).write_bytes(weights.read_bytes())
    command(daemon, "load", "journal", tmp_path / saved.name)
    clients = [uopd.attach("journal", daemon.socket) for _ in range(3)]

    def step_until_it_fails(model):
        steps = 0
        try:
            for result in model.loop(2000, inputs={"x": -X, "at": 0}):
                assert result["steps"] == (steps := steps + 1)
        except uopd.UopdError as error:
            assert error.status == uopd.Status.FAULT
            with pytest.raises(uopd.UopdError, match="half changed"):
                model.state["steps"]
            return True

    with ThreadPoolExecutor(len(clients)) as pool, paused(daemon.status()["pid"]):
        failures = [pool.submit(step_until_it_fails, each) for each in clients]
    assert sum(bool(each.result()) for each in failures) >= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda section: section.update(slots=1), "no pool with 2 or more slots"),
        (lambda section: section.update(slots=60000), "must have 60000 slots"),
        (lambda section: section.update(pages=9999), "must have 9999 pages"),
        (lambda section: section.update(positions=1 << 30), "the limit is"),
        (lambda section: section.update(page_table="steps"), "the page table must be zeros"),
        (lambda section: section.update(page_table="nothing"), 'there is no buffer "nothing"'),
        (lambda section: section["buffers"][0].update(kind="zeros", lines=2), "unknown key"),
        (lambda section: section["entries"].reverse(), 'there is no entry "main"'),
        (lambda section: section["entries"][0].update(reach=["at", "at"]), "only once"),
        (lambda section: section["entries"][1].update(rows=256), "its roster must be zeros"),
        (lambda section: section["entries"][2].update(rows=2), "its rows are not its family's"),
    ],
)
def test_a_damaged_section_is_explained(cpu, saved, tmp_path, change, message):
    uopd.load(saved, cpu.socket).save(tmp_path / "m.json")
    path = models.edit(tmp_path / "m.json", lambda document: change(document["together"]))
    with pytest.raises(uopd.UopdError, match=message):
        uopd.publish("damaged", path, socket=cpu.socket)


def test_inspect_shows_the_pool(cpu, saved):
    assert b"for 12 clients and 24 pages" in command(cpu, "inspect", saved).stdout


# ---- Forks ----


def test_a_fork_goes_on_from_the_state_so_far_and_then_parts(daemon, attach):
    model, expected = attach(), Journal()
    assert_equal(list(looped(model, 100, X, 0)), list(expected.rounds(100, X, 0)))
    fork, forked = model.fork(), copy.deepcopy(expected)
    assert in_use(daemon) == (2, 4)
    assert_equal(model(x=2 * X, at=50), expected.step(2 * X, 50))
    del model
    assert_equal(list(looped(fork, 50, X, 100)), list(forked.rounds(50, X, 100)))
    assert_equal(fork.fork()(x=X, at=150), forked.step(X, 150))
    fork.reset()
    assert_equal(fork(x=X, at=99), Journal().step(X, 99))


def test_a_model_with_no_pool_forks_too(daemon, tmp_path):
    command(daemon, "load", "sums", models.running_sum(tmp_path / "m.json", 2))
    model = uopd.attach("sums", daemon.socket)
    assert model.fork()(x=[X[:4]])[0, 0] == 2
    model(x=[X[:4]])
    command(daemon, "unload", "sums")
    fork = model.fork()
    assert [each(x=[X[:4]])[0, 0] for each in (fork, fork, model)] == [4, 6, 4]


def test_only_an_attached_model_forks(cpu, saved):
    with pytest.raises(uopd.UopdError, match="only an attached model can be forked"):
        uopd.load(saved, cpu.socket).fork()
