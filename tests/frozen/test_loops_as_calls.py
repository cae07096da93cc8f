"""A loop gives what plain calls give, whatever aliases what."""

import random

import numpy as np
import pytest
from frozen import models
from frozen.batches import write_batch
from tinygrad import Tensor

import uopd

ADD = """%0 = buffer i32 1
    %1 = buffer i32 1
    %2 = buffer i32 1
    %3 = scalar i32 -1000 1000
    %4 = const i32 0
    %5 = load i32 %1 %4
    %6 = load i32 %2 %4
    %7 = add i32 %5 %6
    %8 = add i32 %7 %3
    store %0 %4 %8""".splitlines()


@pytest.mark.usefixtures("on_cpu")
def test_feeds_happen_at_once():
    one = Tensor([1])
    step = uopd.freeze(lambda last, now: {"new": last + now, "old": now}, last=one, now=one)
    rounds = step.loop(5, inputs={"last": [1], "now": [1]}, feed={"now": "new", "last": "old"})
    assert [int(each["new"][0]) for each in rounds] == [2, 3, 5, 8, 13]


def random_model(chance, path):
    """Pairs of words. Ports lie in buffers of their own, in each other, or across each other."""
    inputs, outputs, places = [], [], []
    for number in range(chance.randint(1, 3)):
        shared = {"view": ["shared", 8 * number, 8]} if chance.random() < 0.5 else {}
        inputs.append(models.array(f"in{number}", 2, **shared))
        places.append(shared.get("view", [f"in{number}", 0, 8]))
    places += [["shared", 4 * word, 8] for word in range(5)] + [["spare", 0, 8]]
    for number in range(chance.randint(1, 3)):
        outputs.append(models.array(f"out{number}", 2, view=chance.choice(places)))

    def word():
        name, offset, _ = chance.choice(places)
        return [name, offset + chance.choice([0, 4]), 4]

    outputs.append(models.array("flag", view=word()))
    calls = [{"program": "add", "views": [word(), word(), word()], "scalars": ["n"]} for _ in "abc"]
    return write_batch(
        path,
        inputs=[*inputs, {"name": "n", "least": -1000, "most": 1000}],
        outputs=outputs,
        buffers=[models.array(name, 6, kind="zeros") for name in ("shared", "spare")],
        calls=calls,
        programs={"add": ADD},
    )


@pytest.mark.parametrize("seed", range(60))
def test_a_random_loop_gives_what_calls_give(cpu, tmp_path, seed):
    chance = random.Random(seed)
    path = random_model(chance, tmp_path / "m.json")
    looped, called = uopd.load(path, cpu.socket), uopd.load(path, cpu.socket)
    arrays = [name for name in looped.inputs if name != "n"]
    first = {name: [chance.randrange(9), chance.randrange(9)] for name in arrays} | {"n": 1}
    fed = chance.sample(arrays, chance.randint(0, len(arrays)))
    feed = {name: chance.choice(list(looped.outputs)[:-1]) for name in fed}
    inputs, step, expected = dict(first), chance.randint(-3, 3), []
    for _ in range(8):
        expected.append(called(**inputs))
        inputs |= {name: expected[-1][source] for name, source in feed.items()}
        inputs["n"] += step
    flags = [int(each["flag"]) for each in expected]
    stop = chance.choice([*flags, 10**9])
    found = looped.loop(8, inputs=first, feed=feed, advance={"n": step}, stop={"flag": stop})
    np.testing.assert_equal(list(found), expected[: flags.index(stop) + 1 if stop in flags else 8])
