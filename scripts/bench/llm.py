"""Times a GGUF file through uopd.llm: a token, a prompt, many clients, forks and HTTP.

It prepares the file in the user's cache, as `python -m uopd.llm` would.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from scripts import private_daemon
from scripts.bench import clients
from uopd.llm import command
from uopd.llm.engine import Engine

ROUNDS, HISTORY, SYSTEM_TOKENS, LONG_PROMPT = 128, 512, 2000, 4000
WAYS = "token", "prompt", "clients", "ragged", "memory", "http"


def median_seconds(action: Callable[[], object], count: int = 7) -> float:
    times = []
    for _ in range(count):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def loop_from(at: int, token: int = 7) -> clients.Loop:
    inputs = {"token": [[token]], "at": at, "temperature": [1.0], "top_p": [0.95]}
    return {"inputs": inputs, "feed": {"token": "out"}, "advance": {"at": 1}}


def tokens_of(count: int, seed: int) -> list[int]:
    return [int(each) for each in np.random.default_rng(seed).integers(100, 250, count)]


class Bench:
    def __init__(self, engine: Engine, options: argparse.Namespace, flags: list[str]) -> None:
        self.engine, self.options, self.flags = engine, options, flags

    def token(self) -> Iterator[str]:
        model = self.engine.blank.fork()["token"]

        def write(at: int) -> None:
            list(model.loop(32, **loop_from(at)))

        for depth in 64, min(self.engine.context - ROUNDS, 32_000):
            seconds = median_seconds(functools.partial(write, depth)) / 32
            yield f"a token at depth {depth}: {seconds * 1e6:,.0f} µs"

    def prompt(self) -> Iterator[str]:
        model = self.engine.blank.fork()
        for count in self.engine.chunks:
            seconds = median_seconds(
                functools.partial(self.engine.read, model, tokens_of(count, 0), 0)
            )
            yield f"a prompt of {count}: {seconds * 1e3:.1f} ms"

    def rate(self, histories: list[int]) -> float:
        loops = [loop_from(at, 100 + number) for number, at in enumerate(histories)]
        return clients.rate(self.engine.attach, loops, ROUNDS, "token")

    def clients(self) -> Iterator[str]:
        for count in self.options.clients:
            yield f"{count} clients: {self.rate([HISTORY] * count):,.0f} tokens/s"

    def ragged(self) -> Iterator[str]:
        count = max(self.options.clients)
        spread = [int(each) for each in np.geomspace(64, LONG_PROMPT, count)]
        cases = {"spread": spread, "at their mean": [sum(spread) // count] * count}
        for name, histories in (cases | {"at the longest": [LONG_PROMPT] * count}).items():
            yield f"{count} histories {name}: {self.rate(histories):,.0f} tokens/s"

    def pages_in_use(self) -> int:
        models = self.engine.blank.session.status()["models"]
        return sum(each.get("pages_in_use", 0) for each in models)

    def memory(self) -> Iterator[str]:
        def used() -> int:
            return int(self.engine.blank.session.status()["bytes_in_use"])

        before, forks = used(), [self.engine.blank.fork() for _ in range(16)]
        yield f"an idle client: {(used() - before) / len(forks) / 1e6:.1f} MB"
        pages = self.pages_in_use()
        forks[0]["token"](**loop_from(SYSTEM_TOKENS - 1)["inputs"])
        yield f"a client with {SYSTEM_TOKENS} tokens: {self.pages_in_use() - pages} pages"

        def fork() -> None:
            forks.append(forks[0].fork())
            forks[-1].session.synchronize()

        yield f"a fork of {SYSTEM_TOKENS} tokens: {median_seconds(fork) * 1e3:.1f} ms"

    def http(self) -> Iterator[str]:
        with serving(self.flags) as address:
            yield from asyncio.run(over_http(address, min(32, max(self.options.clients))))


@contextlib.contextmanager
def serving(flags: list[str]) -> Iterator[str]:
    serve = [sys.executable, "-m", "uopd.llm", *flags, "--serve", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://\S+", line) for line in server.stderr or ())
            yield next(filter(None, found))[0]
        finally:
            server.terminate()


async def over_http(address: str, streams: int) -> list[str]:
    async def stream(prompt: list[int], most: int) -> tuple[list[float], int]:
        """Returns when it was sent and when each piece came, and how many tokens those had."""
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": most, "stream": True}
        body["stream_options"] = {"include_usage": True}
        times, count = [time.perf_counter()], 0
        async with session.post(
            f"{address}/completions", json=body, raise_for_status=True
        ) as reply:
            async for line in reply.content:
                if found := re.search(rb'"completion_tokens": (\d+)', line):
                    count = int(found[1])
                elif line.startswith(b"data: {"):
                    times.append(time.perf_counter())
        return times, count

    async def first_token(prompt: list[int]) -> float:
        (sent, came, *_), _ = await stream(prompt, 1)
        return came - sent

    async with aiohttp.ClientSession() as session:
        prompts = [tokens_of(HISTORY - 2 * ROUNDS, 0) + tokens_of(1, n) for n in range(streams)]
        await asyncio.gather(*(stream(prompt, 8) for prompt in prompts))
        results = await asyncio.gather(*(stream(prompt, 4 * ROUNDS) for prompt in prompts))
        seconds = max(times[-1] for times, _ in results) - min(times[0] for times, _ in results)
        rate = sum(count for _, count in results) / seconds

        system = tokens_of(SYSTEM_TOKENS, 1)
        first, second = [await first_token(system + tokens_of(20, seed)) for seed in (2, 3)]

        others = asyncio.gather(*(stream(prompt, 2 * ROUNDS) for prompt in prompts[:8]))
        await asyncio.sleep(0.1)
        await first_token(tokens_of(LONG_PROMPT, 4))
        gaps = (b - a for times, _ in await others for a, b in itertools.pairwise(times[1:]))
        return [
            f"{streams} streams over HTTP: {rate:,.0f} tokens/s",
            f"first tokens after one prefix: {first * 1e3:.0f} ms, then {second * 1e3:.0f} ms",
            f"the longest gap beside a prompt of {LONG_PROMPT}: {max(gaps) * 1e3:.0f} ms",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to uopd.llm.")
    parser.add_argument("--only", nargs="*", choices=WAYS, default=WAYS)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32, 64])
    private_daemon.add_arguments(parser)
    options, flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory(prefix="uopd-llm-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
    ):
        os.environ["UOPD_SOCKET"] = socket
        began = time.perf_counter()
        engine, _, _ = command.start(command.parse(flags))
        print(f"{engine.blank.session.device.name}: ready in {time.perf_counter() - began:.1f} s")
        bench = Bench(engine, options, flags)
        for way in options.only:
            for line in getattr(bench, way)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
