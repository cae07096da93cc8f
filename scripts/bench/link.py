"""Measures what the link to a daemon costs: as it is, and through a relay that adds delay."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts import private_daemon
from uopd.library import Batch, Call, Session, View

BULK_BYTES = 64 << 20
WINDOW_CHUNKS, CHUNK_BYTES = 32, 64 << 10  # 2 MiB in flight, as in one of OpenSSH's channels
DOUBLE = """program double
    %0 = buffer u32 32
    %1 = thread i32 0 32
    %2 = load u32 %0 %1
    %3 = add u32 %2 %2
    store %0 %1 %3"""


async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    """Passes bytes on `delay` seconds late, and frees their room in the window as late again."""
    loop, window = asyncio.get_running_loop(), asyncio.Semaphore(WINDOW_CHUNKS)
    with contextlib.suppress(ConnectionError):
        while await window.acquire() and (chunk := await reader.read(CHUNK_BYTES)):
            loop.call_later(delay, writer.write, chunk)
            loop.call_later(2 * delay, window.release)
    loop.call_later(delay, writer.close)


async def relay(path: str, target: str, delay: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_unix_connection(target)
        await asyncio.gather(carry(reader, far_writer, delay), carry(far_reader, writer, delay))

    await (await asyncio.start_unix_server(connect, path)).serve_forever()


@contextlib.contextmanager
def slow_link(folder: str, target: str, round_trip: float) -> Iterator[str]:
    path = f"{folder}/slow-{round_trip}"
    process = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(relay(path, target, round_trip / 2))
    )
    process.start()
    try:
        while process.is_alive() and not private_daemon.listens(path):
            time.sleep(0.01)
        yield path
    finally:
        process.kill()


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(label: str, path: str) -> None:
    with Session(path) as session:
        small = View(session.buffer_create(128), 0, 0, 128)
        call = Batch([Call(session.program_create(DOUBLE), 1)], [small])
        bulk, data = (
            View(session.buffer_create(BULK_BYTES), 0, 0, BULK_BYTES),
            bytearray(BULK_BYTES),
        )

        def steps(count: int) -> None:
            for _ in range(count):
                session.write(small, data)
                session.run(call)
            session.read(small, data)

        def upload() -> None:
            session.write(bulk, data)
            session.synchronize()

        one, hundred = median_seconds(lambda: steps(1), 50), median_seconds(lambda: steps(100), 20)
        up, down = median_seconds(upload, 3), median_seconds(lambda: session.read(bulk, data), 3)
    rates = " | ".join(f"{BULK_BYTES / seconds / 1e6:,.0f}" for seconds in (up, down))
    print(f"| {label} | {one * 1e3:.2f} | {hundred * 1e3:.1f} | {rates} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--delays", type=float, nargs="*", default=[2, 10, 50], help="round trips, in milliseconds"
    )
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="uopd-link-") as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as path,
    ):
        print("| link | 1 step and a read, ms | 100 steps and a read, ms | up, MB/s | down, MB/s |")
        print("| --- | ---: | ---: | ---: | ---: |")
        measure("as it is", path)
        for milliseconds in options.delays:
            with slow_link(folder, path, milliseconds / 1000) as slow:
                measure(f"with {milliseconds:g} ms more", slow)


if __name__ == "__main__":
    main()
