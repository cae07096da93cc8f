"""Two threads do all that can be done with models and their files, in a seeded random order.

The model under test keeps a running sum in two copies, far apart. The plain model of it is a factor
and a total. Each thread has models and files of its own, whose state it knows exactly, and both
swap one resident name. Both also train and save one common model, of which each knows bounds.
"""

import os
import random
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest
from frozen import models

import uopd
from uopd import UopdError

ACTIONS_A_THREAD = 120
STEMS = "a", "b", "c"


class Sum(NamedTuple):
    factor: int
    total: int


def write_model(path: Path, start: Sum) -> Path:
    """Both copies grow by x * factor. One of them is of kind zeros, if it may be."""
    calls = [
        {"program": "p", "views": ["first", "x", "factor", "first"]},
        {"program": "p", "views": ["last", "x", "factor", "last"]},
        {"copy": "last", "to": "out"},
    ]
    add = {"name": "add", "inputs": [models.array("x")], "outputs": [models.array("out")]}
    weights = {"first": [start.total], "factor": [start.factor], "gap": [0] * 999}
    zeros = [] if start.total else [models.array("last", 1, kind="zeros")]
    weights |= {} if zeros else {"last": [start.total]}
    entries, programs = [add | {"calls": calls}], {"p": models.multiply_add(1)}
    return models.write(path, weights, zeros, entries=entries, programs=programs)


def sum_in(state) -> Sum:
    assert state["first"] == state["last"], "these are not of one whole step"
    return Sum(int(state["factor"][0]), int(state["last"][0]))


@dataclass
class Held:
    """A model, and the plain model of it."""

    model: uopd.Frozen
    start: Sum
    now: Sum
    is_attached: bool = False

    def add(self, x: int) -> int:
        self.now = self.now._replace(total=self.now.total + x * self.now.factor)
        return self.now.total


@dataclass
class Common:
    socket: str
    name: str
    model: uopd.Frozen
    resident: Sum
    naming: threading.Lock = field(default_factory=threading.Lock)
    begun: list[int] = field(default_factory=lambda: [0, 0])  # each thread's steps of `model`
    ended: list[int] = field(default_factory=lambda: [0, 0])


class User:
    def __init__(self, common: Common, number: int, folder: Path, seed: int) -> None:
        self.common, self.number, self.folder = common, number, folder
        self.chance = random.Random(2 * seed + number)
        self.files: dict[str, Sum | None] = {}  # by stem; None for a pair that must be refused
        start = Sum(self.chance.randint(1, 9), 0)
        folder.mkdir()
        model = uopd.load(write_model(folder / "start.json", start), common.socket)
        self.held = [Held(model, start, start)]

    def run(self) -> set[str]:
        actions = [getattr(self, name) for name in vars(User) if name.startswith("do_")]
        done = set()
        for _ in range(ACTIONS_A_THREAD):
            action, held = self.chance.choice(actions), self.chance.choice(self.held)
            action(held)
            assert sum_in(held.model.state) == held.now, action.__name__
            done.add(action.__name__)
            del self.held[:-3]
        for stem in list(self.files):
            self.load(stem)
        return done

    def path(self, stem: str, ending: str = ".json") -> Path:
        return self.folder / f"{stem}{ending}"

    def whole_pair(self) -> str | None:
        return self.chance.choice([stem for stem, kept in self.files.items() if kept] or [None])

    def do_call(self, held: Held) -> None:
        x = self.chance.randrange(9)
        assert held.model(x=x) == held.add(x)

    def do_loop(self, held: Held) -> None:
        rounds = self.chance.randrange(30)
        found = list(held.model.loop(rounds, inputs={"x": 2}))
        assert found == [held.add(2) for _ in range(rounds)]

    def do_break(self, held: Held) -> None:
        """What is left is the state of that round or of a later one, whole."""
        for _, total in zip(range(5), held.model.loop(50, inputs={"x": 1}), strict=False):
            assert total == held.add(1)
            with pytest.raises(UopdError, match="ahead"):
                held.model.save(self.path("a", ".safetensors"))
        left = sum_in(held.model.state)
        assert left.total in range(held.now.total, held.now.total + 46 * left.factor, left.factor)
        held.now = held.now._replace(total=left.total)

    def do_save(self, held: Held) -> None:
        stem = self.whole_pair()
        if stem and (held.is_attached or self.chance.random() < 0.3):
            held.model.save(self.path(stem, ".safetensors"))
        elif not held.is_attached:
            held.model.save(self.path(stem := self.chance.choice(STEMS)))
        if stem:
            self.files[stem] = held.now

    def move(self, how) -> str | None:
        if (source := self.whole_pair()) is None:
            return None
        target = self.chance.choice([stem for stem in STEMS if stem != source])
        self.path(target, ".safetensors").unlink(missing_ok=True)
        alone = how is shutil.copy and self.chance.random() < 0.2
        for ending in (".json",) if alone else (".json", ".safetensors"):
            how(self.path(source, ending), self.path(target, ending))
        self.files[target] = None if alone else self.files[source]
        return source

    def do_copy(self, _: Held) -> None:
        self.move(shutil.copy)

    def do_rename(self, _: Held) -> None:
        self.files.pop(self.move(os.rename), None)

    def load(self, stem: str) -> None:
        if (kept := self.files[stem]) is None:
            with pytest.raises(UopdError, match="weights"):
                uopd.load(self.path(stem), self.common.socket)
            return
        self.held.append(Held(uopd.load(self.path(stem), self.common.socket), kept, kept))
        assert sum_in(self.held[-1].model.state) == kept

    def do_load(self, _: Held) -> None:
        if self.files:
            self.load(self.chance.choice(list(self.files)))

    def do_reset(self, held: Held) -> None:
        with self.common.naming:
            held.model.reset()
            held.now = self.common.resident if held.is_attached else held.start

    def do_swap(self, _: Held) -> None:
        if (stem := self.whole_pair()) and self.chance.random() < 0.5:
            start, path = self.files[stem], self.path(stem)
        else:
            start = Sum(self.chance.randint(1, 9), self.chance.choice([0, 100]))
            path = models.edit(write_model(self.path("fresh"), start), models.reverse_keys)
        with self.common.naming:
            uopd.publish(self.common.name, path, socket=self.common.socket)
            self.common.resident = start

    def do_attach(self, _: Held) -> None:
        with self.common.naming:
            model, start = uopd.attach(self.common.name, self.common.socket), self.common.resident
        self.held.append(Held(model, start, start, is_attached=True))

    def do_train_in_common(self, _: Held) -> None:
        common, steps = self.common, self.chance.randint(1, 60)
        common.begun[self.number] += steps
        if self.chance.random() < 0.5:
            totals = list(common.model.loop(steps, inputs={"x": 1}))
        else:
            totals = [common.model(x=1) for _ in range(steps)]
        common.ended[self.number] += steps
        assert sorted(set(map(int, totals))) == totals and totals[-1] <= sum(common.begun)

    def do_save_in_common(self, _: Held) -> None:
        least = sum(self.common.ended)
        self.common.model.save(self.path("common"))
        most = sum(self.common.begun)
        assert (
            least <= sum_in(uopd.load(self.path("common"), self.common.socket).state).total <= most
        )


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", 8))))
def test_state_is_what_a_plain_model_says(cpu, tmp_path, seed):
    start, name = Sum(1, 0), f"sequence{seed}"
    path = write_model(tmp_path / "start.json", start)
    uopd.publish(name, path, socket=cpu.socket)
    common = Common(cpu.socket, name, uopd.load(path, cpu.socket), start)
    users = [User(common, number, tmp_path / str(number), seed) for number in range(2)]
    with warnings.catch_warnings(), ThreadPoolExecutor(2) as pool:
        warnings.filterwarnings("ignore", ".*until they reset")
        done = set().union(*pool.map(User.run, users))
    uopd.unload(name, cpu.socket)
    assert len(done) == 12 and sum_in(common.model.state).total == sum(common.ended)
