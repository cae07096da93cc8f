"""The one pipelined loop, which matmul and attention share.

A block computes tiles of the output, its *jobs*. A job has *steps*, along k or along the keys, and
each step needs a tile of every operand. A *turn* counts the rounds of the loop, and picks a slot.
Turns mostly take the steps in order, but attention skips some. A *loader* runs some turns ahead:

    turn 0:  start(1)    multiply fragments(0)    finish(1)
    turn 1:  start(2)    multiply fragments(1)    finish(2)

So only `finish` may use what `start` kept. A loader with no slots does its work in `fragments`.

If the block has several jobs, a slot that this one no longer needs is filled for the next. So the
next job's loads overlap this one's epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from uopd.backend.ir.builder import Builder
from uopd.backend.ir.expression import Point
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.tile import ZERO
from uopd.backend.ir.values import Sum, Value

FEW_STEPS = 8  # with no more, it pays to repeat the code of the last step without its loads


@dataclass(frozen=True, eq=False)
class Job:
    batch: Point
    place: Mapping[str, Sum]  # which tile it is, along "m" and along "n"
    exists: Value  # false past a block's last job
    following: Job | None = None


class Steps(NamedTuple):
    """The steps of a job, in the order in which they are taken."""

    length: Sum
    at: Callable[[Sum], Sum] = lambda turn: turn  # gives the step that a turn takes


class Loader:
    """Brings one operand's tiles. ir/operand.py has the kinds.

    `start` and `finish` are also called for turns past a job's end. Then `is_wanted` is false,
    which a loader may ignore if the extra load is in bounds and harmless."""

    ahead = 1  # by so many turns
    slots = 1  # the tiles that it has room for
    # Whether threads store tiles for one another. With no spare slot, that takes two in a turn.
    needs_barriers = False

    def open(self, job: Job) -> None:
        """Does what cannot be done before the job's own time."""

    def start(self, step: Sum) -> None:
        """Does what needs no free slot, such as loading into registers."""

    def finish(self, job: Job, turn: Sum, step: Sum, is_wanted: Value) -> None:
        """Fills the slot for that turn, which is free by now."""


class Block(Grid):
    """The program of a block that has jobs."""

    def jobs(self) -> Iterator[Job]:
        """Yields once, for the body of a loop over them."""
        raise NotImplementedError

    def first_job(self) -> Job | None:
        """A block with several jobs gives the first, whose loads start before their loop."""
        return None


class Pipeline:
    """A block with several jobs makes it outside their loop, and names the `first`. With
    `loads_early`, a turn's loads start before its barrier."""

    def __init__(
        self,
        builder: Builder,
        loaders: Sequence[Loader],
        steps_of: Callable[[Job], Steps],
        first: Job | None = None,
        loads_early: bool = False,
    ) -> None:
        self.builder, self.loaders, self.loads_early = builder, loaders, loads_early
        self.steps_of = functools.cache(steps_of)
        self.ahead = max(loader.ahead for loader in loaders)
        self.needs_barriers = any(loader.needs_barriers for loader in loaders)
        if first:
            self.fill(first)

    def turns(self, job: Job) -> Iterator[Sum]:
        """Emits a loop over all of a job's steps. It yields once for that loop's body, and once
        more if the last turn is peeled off."""
        self.open(job)
        length = self.steps_of(job).length
        peels_last = self.needs_barriers and length.bounds()[1] <= FEW_STEPS
        looped = length.plus(-1) if peels_last else length
        if looped != ZERO:
            with self.builder.loop(looped) as turn, self.turn(job, turn):
                yield turn
        if peels_last:
            self.barrier()
            yield looped

    def open(self, job: Job) -> None:
        """Makes sure that the loads for its first turns are on their way."""
        for loader in self.loaders:
            loader.open(job)
        if job.following is None:
            self.fill(job)
            return
        for slot in range(self.ahead):
            self.hand_on(job, Sum(slot))

    @contextmanager
    def turn(self, job: Job, turn: Sum) -> Iterator[None]:
        """Surrounds the work on one turn's tiles with the loads for a later turn."""
        steps = self.steps_of(job)
        if not self.loads_early:
            self.barrier()
        for loader in self.loaders:
            loader.start(steps.at(turn.plus(loader.ahead)))
        if self.loads_early:
            self.barrier()
        yield
        if any(each.needs_barriers and each.slots == each.ahead for each in self.loaders):
            self.barrier()  # the next tile replaces the one that was just read
        for loader in self.loaders:
            self.fill_slot(loader, job, turn.plus(loader.ahead))
        self.hand_on(job, turn.plus(self.ahead))

    def fill(self, job: Job) -> None:
        """Loads the tiles of its first turns, even if it has fewer: a slot that is surely filled
        need not be cleared."""
        for turn in map(Sum, range(self.ahead)):
            due = [loader for loader in self.loaders if turn.constant < loader.ahead]
            for loader in due:
                loader.start(self.steps_of(job).at(turn))
            for loader in due:
                loader.finish(job, turn, self.steps_of(job).at(turn), self.builder.true)

    def hand_on(self, job: Job, turn: Sum) -> None:
        """Gives the turn's slot to the following job, if this one ends before that turn."""
        if job.following:
            has_ended = self.builder.less(self.steps_of(job).length, turn.plus(1))
            slot = self.builder.divide(turn, self.ahead)[1]
            for loader in self.loaders:
                self.fill_slot(loader, job.following, slot, job.following.exists, has_ended)

    def fill_slot(self, loader: Loader, job: Job, turn: Sum, *conditions: Value) -> None:
        steps = self.steps_of(job)
        is_wanted = self.builder.all((self.builder.less(turn, steps.length), *conditions))
        loader.finish(job, turn, steps.at(turn), is_wanted)

    def barrier(self) -> None:
        if self.needs_barriers:
            self.builder.effect("barrier")
