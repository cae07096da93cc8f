"""Finds the sizes that a model can take together, by trying them on the reference runtime.

A file's names do not say how its dimensions are bound. Ids and their mask may be named apart, and
yet be *tied*: equal in every call. The length of a mask over a cache is *derived*: the past length
plus the present one. A size may also be 1 where its fellows are not, and then it is broadcast.
"""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from uopd.library import UopdError
from uopd.onnx.graph import Sizes
from uopd.onnx.reference import RefusalError
from uopd.onnx.samples import Sampler, Style

Shapes = Mapping[str, tuple[int, ...]]
Note = Callable[[str], None]

MAX_ENTRIES = 1024
MOST_COMBINATIONS = 1 << 16
MOST_GUESSES = 256  # at the sizes that were not given
MOST_STEPS = 64  # in search of a shorter size, for a model that takes only some
ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def listed(sizes: Sizes) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


class Planner:
    """Chooses a model's `entries`, and names its axes. `wanted` has the sizes that were given."""

    def __init__(
        self, sampler: Sampler, wanted: Mapping[str, Sequence[int]], pad: bool, note: Note
    ) -> None:
        self.graph, self.sampler, self.wanted = sampler.graph, sampler, wanted
        self.omitted = [name for name in self.graph.dimensions if name not in wanted]
        self._tried: dict[tuple[int, ...], Shapes | RefusalError] = {}
        self.entries = self._possible_entries(note)
        self.names = self._tie()
        if pad:  # padding would turn the one element that is broadcast into several
            self.entries = list(filter(self._keeps_ties, self.entries))
        if not all(map(self._keeps_ties, self.entries)):
            self.names = {name: name for name in self.names}
        if len(self.entries) > MAX_ENTRIES:
            count = len(self.entries)
            raise UopdError(f"these sizes make {count} entries, but the limit is {MAX_ENTRIES}")
        for name in self.omitted:
            taken = ", ".join(map(str, sorted({sizes[name] for sizes in self.entries})))
            note(f"{name} is taken to be {taken}; `--dim {name}=...` gives it other sizes")

    # ---- Entries ----

    def _try(self, sizes: Sizes) -> Shapes | RefusalError:
        key = tuple(sizes[name] for name in self.graph.dimensions)
        if key not in self._tried:
            try:
                outputs = self.sampler.sample(sizes, Style.UNIFORM).outputs
                self._tried[key] = {name: array.shape for name, array in outputs.items()}
            except RefusalError as refusal:
                self._tried[key] = RefusalError(str(refusal))
        return self._tried[key]

    def _takes(self, sizes: Sizes) -> bool:
        return not isinstance(self._try(sizes), RefusalError)

    def _possible_entries(self, note: Note) -> list[Sizes]:
        for name in self.wanted:
            if name not in self.graph.dimensions:
                known = ", ".join(self.graph.dimensions) or "none"
                raise UopdError(f'no input has a dimension "{name}"; they have {known}')
        names = [name for name in self.graph.dimensions if name in self.wanted]
        if (count := math.prod(len(self.wanted[name]) for name in names)) > MOST_COMBINATIONS:
            raise UopdError(f"these sizes make {count} entries, but the limit is {MAX_ENTRIES}")
        entries, refused = [], []
        for choice in itertools.product(*(sorted(set(self.wanted[name])) for name in names)):
            given = dict(zip(names, choice, strict=True))
            if (sizes := self._completed(given)) is None:
                refused.append(self._first_guess(given))
            else:
                entries.append(sizes)
            if len(entries) > MAX_ENTRIES:
                raise UopdError(f"these sizes make more entries than the limit of {MAX_ENTRIES}")
        if refused:
            example = f"{listed(refused[0]) or 'its inputs'}: {self._try(refused[0])}"
            if not entries:
                hint = f"; `--dim {self.omitted[0]}=...` gives other sizes" if self.omitted else ""
                raise RefusalError(f"with {example}{hint}")
            note(f"{len(refused)} of {count} sets of sizes are left out, such as {example}")
        return entries

    def _first_guess(self, given: Sizes) -> Sizes:
        ones = {name: given.get(name, 1) for name in self.graph.dimensions}
        formulas = {name: _evaluated(name, ones) for name in self.omitted}
        return ones | {name: size for name, size in formulas.items() if size is not None}

    def _completed(self, given: Sizes) -> Sizes | None:
        """Adds the sizes that were not given. Each is 1, unless the others decide it."""
        first = self._first_guess(given)
        sums = map(sum, itertools.combinations([*given.values(), 1], 2))
        options = sorted({*given.values(), *sums})
        choices = [dict.fromkeys([first[name], *options]) for name in self.omitted]
        mixed = (dict(zip(self.omitted, each, strict=True)) for each in itertools.product(*choices))
        guesses = itertools.chain(
            [{}, self._by_place(given)], itertools.islice(mixed, MOST_GUESSES)
        )
        whole: Iterator[Sizes] = ({**first, **guess} for guess in guesses)
        sizes = next(filter(self._takes, whole), None)
        for name in self.omitted:
            if sizes is not None and sizes[name] == 1:
                sizes = self._unbroadcast(sizes, name, [size for size in options if size > 1])
        return sizes

    def _places(self, name: str) -> set[int]:
        shapes = [port.shape for port in self.graph.inputs.values()]
        return {shape.index(name) for shape in shapes if name in shape}

    def _by_place(self, given: Sizes) -> Sizes:
        """Guesses that an axis is tied to the one at the same place in another input."""
        pairs = itertools.product(self.omitted, given)
        return {
            name: given[other] for name, other in pairs if self._places(name) & self._places(other)
        }

    def _unbroadcast(self, sizes: Sizes, name: str, options: Sequence[int]) -> Sizes:
        """Gives a dimension the one size other than 1 that it can have, if there is such."""

        def takes(size: int) -> bool:
            return self._takes({**sizes, name: size})

        if options and not (takes(2) and takes(3)):
            for size in options:
                if takes(size) and not takes(size + 1):
                    return {**sizes, name: size}
        return sizes

    # ---- Names ----

    def _tie(self) -> dict[str, str]:
        """Maps each dimension to the name that all those tied to it share."""
        names: dict[str, str] = {}
        largest = max(self.entries, key=lambda sizes: sum(sizes.values()))
        for name in sorted(self.graph.dimensions, key=self.omitted.__contains__):
            if name in names:
                continue
            size = largest[name]
            equal = [other for other in largest if largest[other] == size and other not in names]
            placed = [other for other in equal if self._places(other) & self._places(name)]
            groups = [[name], placed, equal] if size > 1 and len(equal) > 1 else []
            other_sizes = [other for other in (size - 1, size + 1) if other > 1]
            free = (
                group
                for group, other in itertools.product(groups, other_sizes)
                if self._takes({**largest, **dict.fromkeys(group, other)})
            )
            names |= dict.fromkeys(next(free, [name]), name)
        return names

    def _keeps_ties(self, sizes: Sizes) -> bool:
        return all(sizes[name] == sizes[shared] for name, shared in self.names.items())

    def input_axes(self) -> dict[str, list[str | None]]:
        return {
            name: [axis and self.names[axis] for axis in port.axes]
            for name, port in self.graph.inputs.items()
        }

    def output_axes(self, entry: Sizes, others: Sequence[Sizes]) -> dict[str, list[str | None]]:
        """Names each axis of an entry's outputs for the dimension that it follows, among the
        entries and some `others`. What the file calls it settles only a doubt."""
        seen = [(sizes, self._shapes(sizes)) for sizes in (*self.entries, *others)]

        def dimension(output: str, axis: int, rank: int) -> str | None:
            alike = [
                (sizes, shapes[output]) for sizes, shapes in seen if len(shapes[output]) == rank
            ]
            followed = [d for d in entry if all(shape[axis] == sizes[d] for sizes, shape in alike)]
            declared = [d for d in followed if d in self.graph.outputs[output][axis : axis + 1]]
            varying = [d for d in followed if len({sizes[d] for sizes, _ in alike}) > 1]
            return next((self.names[d] for d in (*declared, *varying)), None)

        return {
            output: [dimension(output, axis, len(shape)) for axis in range(len(shape))]
            for output, shape in self._shapes(entry).items()
        }

    def _shapes(self, sizes: Sizes) -> Shapes:
        if isinstance(shapes := self._try(sizes), RefusalError):
            raise shapes
        return shapes

    # ---- Sizes that are padded ----

    def shorter(self, entry: Sizes) -> list[Sizes]:
        """Returns the nearest and the farthest sizes that would be padded to an entry: along each
        dimension alone, along each pair, since a sum moves with its terms, and along them all."""
        room = {}
        for name in dict.fromkeys(self.names[name] for name in self.wanted):
            below = [sizes[name] for sizes in self.entries if sizes[name] < entry[name]]
            if (gap := entry[name] - max(below, default=0) - 1) > 0:
                room[name] = gap
        found: list[Sizes] = []
        for group in _subsets(list(room)):
            cuts = range(1, min(room[name] for name in group) + 1)
            for order in cuts[:MOST_STEPS], cuts[::-1][:MOST_STEPS]:
                tries = (self._cut(entry, group, cut) for cut in order)
                if (sizes := next(filter(None, tries), None)) and sizes not in found:
                    found.append(sizes)
        return found

    def _cut(self, entry: Sizes, group: Sequence[str], cut: int) -> Sizes | None:
        given = {name: entry[name] - cut * (self.names[name] in group) for name in self.wanted}
        sizes = self._completed(given)
        fits = sizes and all(0 < sizes[d] < entry[d] or sizes[d] == entry[d] for d in entry)
        return sizes if sizes and fits and self._keeps_ties(sizes) else None


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for count in sorted({1, 2, len(names)} - {0}):
        yield from itertools.combinations(names, count)


def _evaluated(name: str, sizes: Sizes) -> int | None:
    """Returns the value of a name that is a formula over other dimensions, such as "past + 1"."""

    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else operator.index(node.value)

    try:
        return max(value(ast.parse(name, mode="eval").body), 0)
    except (SyntaxError, ValueError, LookupError, AttributeError, TypeError, ZeroDivisionError):
        return None
