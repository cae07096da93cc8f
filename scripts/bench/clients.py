"""Times many clients of a two-layer LSTM, with `together` and without.

Each client is a process of its own, and loops on the device. scripts.bench.llm times a language
model so.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import uopd
from scripts import private_daemon
from uopd.frozen import Frozen
from uopd.library import Session

if TYPE_CHECKING:
    from uopd.freezing import Live

Loop = dict[str, Any]  # the keywords of a client's loop
WARMING_ROUNDS = 4


def lstm(width: int) -> tuple[Live, Loop]:
    from tinygrad import Tensor, nn

    cells = [nn.LSTMCell(width, width) for _ in range(2)]
    states = [[Tensor.zeros(1, width).contiguous().realize() for _ in "hc"] for _ in cells]

    def step(x: Tensor) -> Tensor:
        for cell, (h, c) in zip(cells, states, strict=True):
            x, next_c = (each.contiguous() for each in cell(x, (h, c)))
            Tensor.realize(x, next_c)
            Tensor.realize(h.assign(x), c.assign(next_c))
        return x

    inputs = {"x": np.ones((1, width), np.float32)}
    return uopd.freeze(step, **inputs), {"inputs": inputs, "feed": {"x": "out"}}


def client(
    attach: Callable[[], Frozen], entry: str, loop: Loop, rounds: int, gate: Any
) -> tuple[float, float]:
    """Returns when its timed loop began and ended."""
    model = attach()[entry]
    for count in WARMING_ROUNDS, rounds:
        gate.wait()
        began = time.monotonic()
        for _ in model.loop(count, **loop):
            pass
    return began, time.monotonic()


def rate(
    attach: Callable[[], Frozen], loops: list[Loop], rounds: int, entry: str = "main"
) -> float:
    """Returns the steps in a second of a client for each loop, in all."""
    spawning, count = multiprocessing.get_context("spawn"), len(loops)
    with spawning.Manager() as manager, spawning.Pool(count) as pool:
        gate = manager.Barrier(count)
        work = [(attach, entry, loop, rounds, gate) for loop in loops]
        starts, ends = zip(*pool.starmap(client, work, 1), strict=True)
    return float(count * rounds / (max(ends) - min(starts)))


def fork_seconds(socket: str, loop: Loop) -> float:
    model, times = uopd.attach("together", socket), []
    model(**loop["inputs"])
    for _ in range(9):
        began = time.monotonic()
        fork = model.fork()
        times.append(time.monotonic() - began)
        del fork
    return float(np.median(times))


def load(options: argparse.Namespace, folder: str, socket: str) -> Loop:
    os.environ.update(DEV="UOPD", UOPD_SOCKET=socket)
    step, loop = lstm(options.width)
    for name in "apart", "together":
        if name == "together":
            step.together(max(*options.clients, 2))
        step.save(f"{folder}/model.json")
        uopd.publish(name, f"{folder}/model.json", socket=socket)
    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--clients", type=int, nargs="+", default=[1, 8, 32, 64], help="how many, in turn")
    add("--rounds", type=int, default=128, help="of each client's loop")
    add("--width", type=int, default=1024, help="of the LSTM")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="uopd-clients-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
        Session(socket) as session,
    ):
        loop = load(options, folder, socket)
        print(f"{session.device.name}: steps a second, in all\n")
        print("| clients | apart | together | ratio |\n| ---: | ---: | ---: | ---: |")
        for count in options.clients:
            apart, together = (
                rate(functools.partial(uopd.attach, name, socket), [loop] * count, options.rounds)
                for name in ("apart", "together")
            )
            print(
                f"| {count} | {apart:,.0f} | {together:,.0f} | {together / apart:.2f} |", flush=True
            )
        print(f"\nA fork takes {fork_seconds(socket, loop) * 1e3:.1f} ms.")


if __name__ == "__main__":
    main()
