"""Runs tinygrad's own suite, test/backend of a checkout, on uopd and on a back end of tinygrad's.

It fails if a test fails on uopd that skips.txt does not excuse and, with --peer, that
passes on the peer. Arguments after "--" go to pytest.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import private_daemon
from uopd.library import Session, library_path

ROOT = Path(__file__).resolve().parents[2]
OUTCOMES = ("passed", "failed", "skipped", "inapplicable")
CRASHES = (-signal.SIGABRT, -signal.SIGSEGV)

Outcomes = dict[str, str]  # by test


class Suite:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        paths = [options.checkout, ROOT, ROOT / "python-shim"]
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self.env = {
            "XDG_CACHE_HOME": str(folder / "cache"),
            "RUN_SLOW": "1",  # or whole files skip themselves
            "PARALLEL": "0",
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), *inherited])),
            "UOPD_LIBRARY": str(library_path()),
            "CONFORMANCE_TIER": options.tier,
        }

    def run(self, device: str) -> Outcomes:
        parts = [(name, part) for name in self.options.files for part in range(self.options.split)]
        with ThreadPoolExecutor(self.options.jobs) as pool:
            results = pool.map(lambda part: self.run_part(device, *part), parts)
            return {test: outcome for result in results for test, outcome in result.items()}

    def run_part(self, device: str, name: str, part: int) -> Outcomes:
        stem = (self.options.logs or self.folder).absolute() / f"{device}-{name}-{part}"
        record, log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        record.write_text("")
        env = {"DEV": device, "CONFORMANCE_RECORD": str(record)}
        env["CONFORMANCE_PART"] = f"{part}/{self.options.split}"
        command = [
            "-m",
            "pytest",
            "-q",
            "-p",
            "scripts.conformance.plugin",
            "-p",
            "no:cacheprovider",
        ]
        command = [sys.executable, *command, f"test/backend/{name}.py", *self.options.pytest]
        outcomes: Outcomes = {}
        with log.open("w") as output:
            # The suite aborts a process whose test runs too long. A new one takes the tests left.
            while True:
                code = subprocess.call(
                    command,
                    cwd=self.options.checkout,
                    env=self.env | env,
                    stdout=output,
                    stderr=output,
                )
                done = len(outcomes)
                outcomes = dict(json.loads(line) for line in record.read_text().splitlines())
                if code not in CRASHES or len(outcomes) == done:
                    break
        if code not in (0, 1, 5) and "failed" not in outcomes.values():  # 5: it has no tests
            outcomes[f"{name}.py"] = "failed"
        counts = Counter(outcomes.values())
        print(f"{device} {name}: {dict(counts)}", file=sys.stderr, flush=True)
        for test in (test for test, outcome in outcomes.items() if outcome == "failed"):
            print(f"  failed: {test}", file=sys.stderr, flush=True)
        return outcomes


def print_counts(results: dict[str, Outcomes]) -> None:
    print(f"| back end | {' | '.join(OUTCOMES)} |\n| --- |{' ---: |' * len(OUTCOMES)}")
    for device, outcomes in results.items():
        counts = Counter(outcomes.values())
        print(f"| {device} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")


def judge(ours: Outcomes, theirs: Outcomes | None) -> int:
    faults = 0
    for test, outcome in sorted(ours.items()):
        expected = theirs is None or theirs.get(test) not in ("failed", "skipped")
        if outcome == "failed":
            faults += expected
            print(f"{'FAILS' if expected else 'fails, and does not pass on the peer'}: {test}")
        elif outcome == "skipped" and theirs and theirs.get(test) == "passed":
            print(f"skips itself on uopd, but passes on the peer: {test}")
    return int(faults > 0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkout", type=lambda path: Path(path).resolve(), help="of tinygrad 0.14")
    add("files", nargs="*", help="such as test_ops; by default all")
    add("--peer", action="store_true", help="also run on tinygrad's back end for the same hardware")
    add("--jobs", type=int, default=os.cpu_count(), help="how many processes run at once")
    add("--split", type=int, default=1, help="how many processes share each file")
    add("--logs", type=Path, help="keep pytest's output and each test's outcome in this folder")
    private_daemon.add_arguments(parser)
    ours = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    options = parser.parse_intermixed_args(ours)
    options.pytest = sys.argv[len(ours) + 2 :]
    present = sorted(path.stem for path in options.checkout.glob("test/backend/test_*.py"))
    options.files = [name.removesuffix(".py") for name in options.files] or present
    if missing := set(options.files or ["test_*"]) - set(present):
        parser.error(f"{options.checkout} has no test/backend/{missing.pop()}.py")
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    return options


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="uopd-conformance-") as name:
        suite = Suite(options, Path(name))
        with private_daemon.serve(options, suite.folder, suite.env) as socket:
            with Session(socket) as session:
                peer = private_daemon.PEERS[session.device.driver]
            suite.env["UOPD_SOCKET"] = socket
            results = {"UOPD": suite.run("UOPD")}
        if options.peer:
            results[peer] = suite.run(peer)
    print_counts(results)
    return judge(results["UOPD"], results.get(peer))


if __name__ == "__main__":
    sys.exit(main())
