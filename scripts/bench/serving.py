"""Serves a sentence encoder's ONNX file to several processes at once, as a resident model.

It converts and loads the file as docs/onnx.md does. Every answer is compared with ONNX Runtime's
for the same request. On a CPU, as many processes of ONNX Runtime are timed too.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import uopd
from scripts import private_daemon
from uopd.library import Session

Request = dict[str, Any]
NAME, OUTPUT, REQUESTS_EACH, TOLERANCE = "encoder", "last_hidden_state", 2, 2e-3


def in_onnx_runtime(path: str, threads: int) -> Callable[..., Any]:
    """With no `threads`, it takes as many as it likes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **request: {OUTPUT: session.run([OUTPUT], request)[0]}


def requests_of(client: int, lengths: list[int]) -> list[Request]:
    random = np.random.default_rng(client)
    texts = (random.integers(1000, 20000, (1, length)) for length in lengths * REQUESTS_EACH)
    return [{"input_ids": t, "attention_mask": t * 0 + 1, "token_type_ids": t * 0} for t in texts]


def ask(opening: Any, work: list[tuple[Request, Any]], seconds: float, start: Any) -> float:
    """Returns its requests a second. Answers are checked once the time is up."""
    model, answers = opening[0](*opening[1:]), {}
    for timed in (False, True):
        start.wait()
        began = time.perf_counter()
        for count in itertools.count(1):
            answers[count % len(work)] = model(**work[count % len(work)][0])[OUTPUT]
            if (took := time.perf_counter() - began) > (seconds if timed else seconds / 2):
                break
    for number, answer in answers.items():
        np.testing.assert_allclose(answer, work[number][1], atol=TOLERANCE)
    return count / took


def rate(opening: Any, works: list[Any], seconds: float) -> float:
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, spawning.Pool(len(works)) as pool:
        start = manager.Barrier(len(works))
        return sum(pool.starmap(ask, [(opening, work, seconds, start) for work in works], 1))


def load(options: argparse.Namespace, folder: str, socket: str) -> None:
    env = {**os.environ, "DEV": "UOPD", "UOPD_SOCKET": socket}
    saved = f"{folder}/model.json"
    sizes = {"batch_size": options.batches, "sequence_length": options.lengths}
    flags = [f"--dim={name}={','.join(map(str, each))}" for name, each in sizes.items()]
    converting = [sys.executable, "-m", "uopd.onnx", options.file, saved, *flags, "--pad"]
    subprocess.run(converting, env=env, check=True)
    together = ["--together", "batch_size"] * (len(options.batches) > 1)
    subprocess.run([private_daemon.binary(), "load", NAME, saved, *together], env=env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", help="such as Xenova/all-MiniLM-L6-v2's onnx/model.onnx")
    add("--clients", type=int, nargs="+", default=[1, 4], help="how many processes, in turn")
    add("--lengths", type=int, nargs="+", default=[16, 32, 64, 128], help="asked for in turn")
    add("--batches", type=int, nargs="+", default=[1, 4], help="calls that may run together")
    add("--seconds", type=float, default=3, help="for each measurement")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    reference = in_onnx_runtime(options.file, 0)
    works = [
        [(each, reference(**each)[OUTPUT]) for each in requests_of(client, options.lengths)]
        for client in range(max(options.clients))
    ]
    with (
        tempfile.TemporaryDirectory(prefix="uopd-serving-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
        Session(socket) as session,
    ):
        load(options, folder, socket)
        sides: dict[str, Any] = {"uopd": (uopd.attach, NAME, socket)}
        if session.device.driver == "cpu":
            sides["ONNX Runtime"] = in_onnx_runtime, options.file, 0
            sides["with one thread each"] = in_onnx_runtime, options.file, 1
        print(f"{session.device.name}: requests a second\n")
        print(f"| clients | {' | '.join(sides)} |\n{'| ---: ' * (1 + len(sides))}|")
        for count in options.clients:
            rates = (rate(each, works[:count], options.seconds) for each in sides.values())
            print(f"| {count} | {' | '.join(f'{each:,.0f}' for each in rates)} |", flush=True)
        print(f"\nThe daemon holds {session.status()['bytes_reserved'] / 1e6:.0f} MB for it.")


if __name__ == "__main__":
    main()
