"""Shares the compiler's slow functions among tinygrad's pool of processes, and remembers results.

A pass calls `ahead` with all that it is going to ask, and then goes through its calls in order.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from tinygrad.engine import worker
from tinygrad.helpers import ALLOW_DEVICE_USAGE, DEV, PARALLEL, Context, ceildiv, disable_gc
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd import progress
from uopd.backend import disk
from uopd.backend.tinygrad.private import all_settings

MOST_REMEMBERED = 1 << 14
WORTH_SECONDS = 0.002  # anything quicker is worked out again, and not kept on disk
LEAST_TO_START = 4  # tasks; fewer are done before the pool would be ready
TASKS_EACH = 8  # for a process, so that none is left with much to do at the end
LIFETIME_TASKS = 1024
WORKERS_OWN = "ALLOW_DEVICE_USAGE", "VIZ", "TRACK_MATCH_STATS"  # settings that tinygrad gives them

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Arguments = tuple[Any, ...]

started_early: weakref.WeakSet[object] = weakref.WeakSet()  # pools


class Shared(Generic[Parameters, Result]):
    """Decorates a module's function of its positional arguments alone. Those and its result must
    pickle. Results are kept on disk too."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self.function, self.name = function, f"{function.__module__}:{function.__name__}"
        self.known: dict[Arguments, Result] = {}
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if arguments not in self.known:
            entry = self.entry(arguments)
            found = disk.read(entry) or [self.made(arguments, entry)]
            self.remember(arguments, found[0])
        return self.known[arguments]

    def entry(self, arguments: Arguments) -> Path | None:
        return disk.entry_of((self.name, key_of(arguments), all_settings()))

    def made(self, arguments: Arguments, entry: Path | None) -> Result:
        return disk.made_for(entry, functools.partial(self.function, *arguments), WORTH_SECONDS)

    def remember(self, arguments: Arguments, result: Result) -> None:
        if len(self.known) >= MOST_REMEMBERED:
            del self.known[next(iter(self.known))]
        self.known[arguments] = result

    def ahead(self, wanted: Iterable[Arguments], what: str) -> None:
        """Works out those that are not known yet. A terminal shows a long wait as `what`."""
        missing = []
        for arguments in [each for each in dict.fromkeys(wanted) if each not in self.known]:
            entry = self.entry(arguments)
            if found := disk.read(entry):
                self.remember(arguments, found[0])
            else:
                missing.append((self.name, arguments, entry))
        for (_, arguments, _), result in in_parallel(made_by, missing, what):
            self.remember(arguments, result)


def made_by(name: str, arguments: Arguments, entry: Path | None) -> Any:
    return pkgutil.resolve_name(name).made(arguments, entry)


def in_parallel(
    function: Callable[..., Any], tasks: Sequence[Arguments], what: str
) -> Iterator[tuple[Arguments, Any]]:
    """Yields each task with the function's result for it, in the order in which they are done."""
    least = 2 if worker.worker_pool else LEAST_TO_START
    pool = worker.get_worker_pool() if len(tasks) >= least and PARALLEL > 1 else None
    results: Iterable[tuple[int, Any]] = enumerate(itertools.starmap(function, tasks))
    if pool:
        work = functools.partial(work_out, function, shared_settings())
        at_a_time = ceildiv(len(tasks), TASKS_EACH * PARALLEL.value)
        results = pool.imap_unordered(work, enumerate(tasks), at_a_time)
    with progress.waiting(what, len(tasks)) as wait:
        try:
            for number, result in results:
                wait.done += 1
                yield tasks[number], result
        except KeyboardInterrupt:
            worker.terminate_worker_pool()
            raise


@disable_gc()
def work_out(
    function: Callable[..., Any], settings: dict[str, Any], task: tuple[int, Arguments]
) -> tuple[int, Any]:
    number, arguments = task
    with Context(**settings):
        return number, function(*arguments)


def keep_processes() -> None:
    """tinygrad replaces a process after sixteen tasks, in case a vendor's compiler has leaked in
    it. None runs there for this device, and a new process has to warm up."""
    if DEV.device == "UOPD":
        os.environ.setdefault("BEAM_MAX_TASKS_PER_CHILD", str(LIFETIME_TASKS))


def start_early() -> None:
    """Has the processes start and import the compiler, while this one does other work."""
    keep_processes()  # no device may be open yet
    if (pool := worker.get_worker_pool() if spare_count() else None) and pool not in started_early:
        started_early.add(pool)
        pool.map_async(import_passes, range(PARALLEL.value), chunksize=1)


def import_passes(_: int) -> None:
    for package in ("uopd.backend.regions", "uopd.backend.schedules"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")


def shared_settings() -> dict[str, Any]:
    return {name: each for name, each in all_settings().items() if name not in WORKERS_OWN}


def spare_count() -> int:
    """Counts the processes that can be kept busy for long, and still leave some for the passes."""
    return PARALLEL.value // 2 if PARALLEL >= 4 and worker.get_worker_pool() else 0


def in_background(function: Callable[..., None], tasks: Sequence[Arguments]) -> Callable[[], None]:
    """Starts calls that may use a device, and returns what waits for them all."""
    pool, settings = worker.get_worker_pool() if tasks else None, shared_settings()
    started = [pool.apply_async(with_devices, (function, settings, each)) for each in tasks if pool]

    def wait() -> None:
        for each in started:
            each.get()

    return wait


def with_devices(function: Callable[..., None], settings: dict[str, Any], task: Arguments) -> None:
    ALLOW_DEVICE_USAGE.value = 1  # for good, since tinygrad closes the devices as the process ends
    with Context(**settings):
        function(*task)


def key_of(argument: object) -> object:
    """Returns what stands for an argument in every process."""
    if isinstance(argument, tuple):
        return tuple(map(key_of, argument))
    if isinstance(argument, UOp):
        return argument.key, argument.tag
    return (
        argument.target
        if isinstance(argument, Renderer)
        else getattr(argument, "__name__", argument)
    )
