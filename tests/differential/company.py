"""Runs a program as one row of a shared run, beside rows of other data."""

import os
import tempfile

import numpy as np
from company import in_one_run
from tinygrad import Device

import uopd

ROWS = 4
MOST_OWN_BYTES = 512 << 10  # a call that is held up must fit in its session's staging


def scrambled(array, random):
    """Gives the same values in other places, and among floats some hostile ones."""
    other = random.permutation(array.ravel()).reshape(array.shape)
    if array.dtype.kind == "f":
        hostile = random.choice([np.nan, np.inf, 3e38, 1e-38], array.shape)
        other = np.where(random.random(array.shape) < 0.2, hostile, other).astype(array.dtype)
    return other


def in_company(program, seed):
    """Gives the program's results from two runs of `ROWS` rows whose other rows differ; in the
    first, one is empty. Some inputs are each caller's own, and the others are weights."""
    random, tensors = np.random.default_rng(seed), program.tensors()
    arrays = dict(zip(tensors, program.inputs.values(), strict=True))
    own = {}
    for name, each in arrays.items():
        fits = sum(np.asarray(array).nbytes for array in (each, *own.values())) <= MOST_OWN_BYTES
        if fits and (not own or random.random() < 0.6):
            own[name] = np.array(each)

    def step(**given):
        cast = {name: each.cast(tensors[name].dtype).contiguous() for name, each in given.items()}
        return program.function(**tensors | {name: each.realize() for name, each in cast.items()})

    socket, name = Device.default.connection.socket, f"differential{os.getpid()}"
    with tempfile.TemporaryDirectory() as folder:
        uopd.freeze(step, **own).together(ROWS).save(f"{folder}/m.json")
        uopd.publish(name, f"{folder}/m.json", socket=socket)
    try:
        others = [
            {key: scrambled(each, random) for key, each in own.items()} for _ in range(ROWS - 1)
        ]
        companies = [own] * (ROWS - 1), [others[0], own, *others[1:]]
        return [in_one_run(name, socket, callers)[1] for callers in companies]
    finally:
        uopd.unload(name, socket)
