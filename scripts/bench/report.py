"""The benchmark's results as Markdown tables. A column that no workload has is left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Result = dict[str, Any]
Column = tuple[str, Callable[[Result], str]]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def cell(contender: str, key: str) -> Callable[[Result], str]:
    return lambda result: figure(result[contender][key])


def ratio(other: str) -> Callable[[Result], str]:
    return lambda result: f"{result[other]['median_us'] / result['uopd']['median_us']:.2f}"


def count(key: str) -> Callable[[Result], str]:
    return lambda result: f"{result['uopd']['counts'][key]:,}"


def verdict(result: Result) -> str:
    if "failure" in result:
        return "FAILED"
    word = "agree" if result["agrees"] else "DIFFER"
    return f"{word}: {result['difference']:.0e} of {result['tolerance']:.0e}"


def table(results: list[Result], columns: list[Column]) -> str:
    def text(result: Result, column: Column) -> str:
        try:
            return column[1](result)
        except KeyError:
            return ""

    cells = [["workload", *(result["workload"] for result in results)]]
    for column in columns:
        if any(texts := [text(result, column) for result in results]):
            cells.append([column[0], *texts])
    widths = [max(map(len, column)) for column in cells]
    rows = [list(row) for row in zip(*cells, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        f"| {' | '.join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])} |"
        for name, *rest in rows
    )


def report(device: str, peer: str, results: list[Result]) -> str:
    times: list[Column] = [
        ("uopd", cell("uopd", "median_us")),
        (peer, cell("peer", "median_us")),
        ("ratio", ratio("peer")),
        ("frozen", cell("frozen", "median_us")),
        ("frozen p99", cell("frozen", "p99_us")),
        ("looped", cell("frozen", "looped_us")),
        ("JITBEAM=2", cell("beam", "median_us")),
        ("PyTorch", cell("torch", "median_us")),
        ("outputs", verdict),
    ]
    details: list[Column] = [
        ("uopd p99", cell("uopd", "p99_us")),
        (f"{peer} p99", cell("peer", "p99_us")),
        ("uopd device", cell("uopd", "device_us")),
        (f"{peer} device", cell("peer", "device_us")),
        ("uopd warm-up", cell("uopd", "warmup_s")),
        ("then compiling", cell("uopd", "settling_s")),
        (f"{peer} warm-up", cell("peer", "warmup_s")),
    ]
    counters = ("steps", "launches", "interpreted", "compiled", "native")
    return "\n\n".join(
        [
            f"{device}: microseconds a step from Python (medians); the ratio is {peer} over uopd",
            table(results, times),
            "99th percentiles and time on the device in microseconds, warm-up in seconds",
            table(results, details),
            "The daemon's launches and work items during the timed steps",
            table(results, [(name, count(name)) for name in counters]),
        ]
    )
