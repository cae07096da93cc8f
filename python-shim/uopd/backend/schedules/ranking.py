"""Ranks options by their cost. Every schedule and rewrite is chosen by this one comparison."""

from __future__ import annotations

import fnmatch
import random
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from uopd.backend.analysis.chip import Chip


class Option(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Names each thing that the option applies, as FAMILY or FAMILY_SIZES."""

    @property
    def cycles(self) -> float: ...


Some = TypeVar("Some", bound=Option)


def family_of(name: str) -> str:
    return name.partition("_")[0]


def ranked(options: Iterable[Some], chip: Chip) -> list[Some]:
    """Puts the cheapest first, and of equals the earlier, unless a test forces another order."""
    by_cost = sorted(options, key=lambda option: option.cycles)
    if chip.force and by_cost:
        return in_forced_order(by_cost, chip.force.split("/"))
    return by_cost


def best(options: Iterable[Some], chip: Chip) -> Some:
    return ranked(options, chip)[0]


def in_forced_order(options: list[Some], words: list[str]) -> list[Some]:
    """Orders options as a test asks. Those that match the most patterns among `words` come first.

    A word of digits is a seed that shuffles them. Each family is then as likely to come first,
    however many sizes it offers.
    """

    def draw(names: Iterable[str]) -> float:
        return random.Random(repr((words, options[0].cycles, *names))).random()

    def lot(option: Option) -> tuple[float, float]:
        return draw(map(family_of, option.names)), draw(option.names)

    def matches(option: Option) -> int:
        names = (*option.names, *map(family_of, option.names))
        return sum(bool(fnmatch.filter(names, word)) for word in words)

    if any(map(str.isdigit, words)):
        options = sorted(options, key=lot)
    return sorted(options, key=matches, reverse=True)
