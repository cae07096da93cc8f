"""Times many clients of one stateful model, each in its own process, with `together` and without.

Each client loops on the device. The model is a two-layer LSTM, or the language model in a GGUF file
with some tokens of history.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import uopd
from scripts import private_daemon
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


def language_model(path: str, context: int, history: int) -> tuple[Live, Loop]:
    from tinygrad import Tensor, Variable
    from tinygrad.llm.model import Transformer

    model, cold = Transformer.from_gguf(path, context)[0], Tensor([0.0]).realize()
    at = Variable("at", 0, model.max_context - 1).bind(0)
    step = uopd.freeze(lambda token, at: model.forward(token, at, cold), token=[[7]], at=at)
    inputs = {"token": [[7]], "at": history}
    return step, {"inputs": inputs, "feed": {"token": "out"}, "advance": {"at": 1}}


def client(name: str, socket: str, loop: Loop, rounds: int, gate: Any) -> tuple[float, float]:
    """Returns when its timed loop began and ended."""
    model = uopd.attach(name, socket)
    for count in WARMING_ROUNDS, rounds:
        gate.wait()
        began = time.monotonic()
        for _ in model.loop(count, **loop):
            pass
    return began, time.monotonic()


def rate(name: str, socket: str, loop: Loop, clients: int, rounds: int) -> float:
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, spawning.Pool(clients) as pool:
        work = name, socket, loop, rounds, manager.Barrier(clients)
        starts, ends = zip(*pool.starmap(client, [work] * clients, 1), strict=True)
    return float(clients * rounds / (max(ends) - min(starts)))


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
    if options.model == "lstm":
        step, loop = lstm(options.width)
    else:
        step, loop = language_model(options.model, options.context, options.history)
    for name in "apart", "together":
        if name == "together":
            step.together(max(*options.clients, 2))
        step.save(f"{folder}/model.json")
        uopd.publish(name, f"{folder}/model.json", socket=socket)
    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="lstm | FILE.gguf")
    add("--clients", type=int, nargs="+", default=[1, 8, 32, 64], help="how many, in turn")
    add("--rounds", type=int, default=128, help="of each client's loop")
    add("--width", type=int, default=1024, help="of the LSTM")
    add("--context", type=int, default=4096, help="of the language model")
    add("--history", type=int, default=512, help="its tokens before the first round")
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
                rate(name, socket, loop, count, options.rounds) for name in ("apart", "together")
            )
            print(
                f"| {count} | {apart:,.0f} | {together:,.0f} | {together / apart:.2f} |", flush=True
            )
        print(f"\nA fork takes {fork_seconds(socket, loop) * 1e3:.1f} ms.")


if __name__ == "__main__":
    main()
