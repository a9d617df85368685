"""Proves that an algorithm gives a collective's meaning, by running it on symbols."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from maiaray.collectives.meanings import PartialSum
from maiaray.collectives.recording import RANK, Action, ActionBlock, Collective, Parts, Store
from maiaray.emulator.isa.expr import evaluate
from maiaray.errors import ProgramError

MOST_MEMBERS = 256
"""The work grows as the square of the group."""

Cell = tuple[Store, int, int, int]
"""A store, a slot, a part in that, and a stretch of the part."""


class _Place(NamedTuple):
    """`Parts`, for one member and one loop iteration."""

    parts: Parts
    slot: int
    first: int
    position: int
    length: int


class _Op(NamedTuple):
    action: Action
    peer: int
    places: list[_Place]


class _Message(NamedTuple):
    op: _Op
    step: int
    contents: list[PartialSum]


def verify(collective: Collective) -> None:
    """Raises ProgramError at the line of the first mistake."""
    _Proof(collective).run()


class _Proof:
    def __init__(self, collective: Collective) -> None:
        self._collective, self._size = collective, collective.size
        named = (p for each in collective._program.actions() for p in (each.parts, *each.terms))
        self._cuts = sorted(
            {Fraction(0), Fraction(1), *(edge for parts in named for edge in parts._share)}
        )
        self._steps: list[list[list[_Op]]] = [[] for _ in range(self._size)]
        self._memory: list[dict[Cell, PartialSum]] = [{} for _ in range(self._size)]
        self._under_way: dict[tuple[int, int], deque[_Message]] = defaultdict(deque)

    def run(self) -> None:
        collective, ranks = self._collective, np.arange(self._size)
        with np.errstate(divide="ignore"):
            self._unroll(collective._program, {RANK: ranks}, ranks >= 0)
        for rank in range(self._size):
            if collective._meaning.name != "broadcast" or rank == collective.root:
                for cell, part in self._whole(collective.input, rank):
                    self._memory[rank][cell] = PartialSum(part, 1 << rank)
        members = {rank: self._member(rank) for rank in range(self._size)}
        waiting: dict[int, _Op | None] = {}
        while members:
            before, waiting = waiting, {rank: next(each, None) for rank, each in members.items()}
            members = {rank: each for rank, each in members.items() if waiting[rank]}
            if members and all(waiting[rank] is before.get(rank) for rank in waiting):
                rank, op = next((rank, op) for rank, op in waiting.items() if op)
                raise op.action.error(
                    f"member {rank} waits for ever for this message from member {op.peer}."
                )
        for (rank, peer), left in self._under_way.items():
            if left:
                raise left[0].op.action.error(f"member {peer} never receives this from {rank}.")
        for rank in range(self._size):
            self._require_result(rank)

    def _unroll(self, block: ActionBlock, registers: dict[int, Any], active: np.ndarray) -> None:
        def each_rank(value: Any) -> Any:
            return evaluate(value, registers, np.minimum, np.maximum) + np.zeros(self._size, int)

        counts = each_rank(block.count) * active
        for iteration in range(counts.max()):
            ranks = np.flatnonzero(counts > iteration).tolist()
            if block.register is None:
                for rank in ranks:
                    self._steps[rank].append([])
            else:
                registers[block.register] = np.full(self._size, iteration)
            for node in block.body:
                if isinstance(node, ActionBlock):
                    self._unroll(node, registers, counts > iteration)
                    continue
                peers, named = each_rank(node.peer).tolist(), (node.parts, *node.terms)
                numbers = [
                    np.transpose(list(map(each_rank, _numbers(each)))).tolist() for each in named
                ]
                for rank in ranks:
                    places = [_Place(p, *n[rank]) for p, n in zip(named, numbers, strict=True)]
                    self._steps[rank][-1].append(_Op(node, peers[rank], places))

    def _member(self, rank: int) -> Iterator[_Op]:
        """Yields a receive for as long as it has to wait."""
        for step, ops in enumerate(self._steps[rank]):
            for op in ops:
                if not 0 <= op.peer < self._size:
                    raise op.action.error(f"member {rank} has no peer {op.peer}.")
                if op.action.kind == "send":
                    contents = self._read(rank, op, op.places[0])
                    self._under_way[rank, op.peer].append(_Message(op, step, contents))
            self._compute(rank, ops, "copy")
            receives = [op for op in ops if op.action.kind == "receive"]
            left = Counter(op.peer for op in receives)
            for op in receives:
                while not self._under_way[op.peer, rank]:
                    yield op
                left[op.peer] -= 1
                self._receive(rank, op, left[op.peer] > 0)
            self._compute(rank, ops, "add")

    def _compute(self, rank: int, ops: list[_Op], kind: str) -> None:
        """A copy is a sum of one term. Those of a step cannot see each other's results."""
        results = [(op, self._sum(rank, op)) for op in ops if op.action.kind == kind]
        for op, contents in results:
            self._write(rank, op, contents)

    def _receive(self, rank: int, op: _Op, more: bool) -> None:
        queue = self._under_way[op.peer, rank]
        message = queue.popleft()
        self._require_alike(rank, op, op.places[0], message.op.places[0], "what was sent")
        # The schedule repeats each step for every slice of the data.
        if more != (bool(queue) and queue[0].step == message.step):
            raise op.action.error(
                f"what member {op.peer} sends to {rank} in one step must be received in one."
            )
        self._write(rank, op, message.contents)

    def _sum(self, rank: int, op: _Op) -> list[PartialSum]:
        terms = []
        for place in op.places[1:]:
            self._require_alike(rank, op, op.places[0], place, "a term")
            slots = range(place.parts._store.slots) if place.parts._slot is None else [place.slot]
            terms += [self._read(rank, op, place._replace(slot=slot)) for slot in slots]
        contents = []
        for first, *others in zip(*terms, strict=True):
            total = first
            for other in others:
                if other.part != total.part or other.members & total.members:
                    why = "another part" if other.part != total.part else "so a term counts twice"
                    terms_named = f"{_spelled(other)} to {_spelled(total)}"
                    raise op.action.error(f"member {rank} adds {terms_named}, {why}.")
                total = PartialSum(total.part, total.members | other.members)
            contents.append(total)
        return contents

    def _read(self, rank: int, op: _Op, place: _Place) -> list[PartialSum]:
        contents = []
        for cell, position in self._cells(rank, op, place):
            if cell not in self._memory[rank]:
                raise op.action.error(f"member {rank} reads {_named(cell)} before it is there.")
            contents.append(self._memory[rank][cell])
            self._require_position(rank, op, contents[-1], position)
        return contents

    def _write(self, rank: int, op: _Op, contents: list[PartialSum]) -> None:
        cells = self._cells(rank, op, op.places[0])
        for (cell, position), content in zip(cells, contents, strict=True):
            if cell in self._memory[rank] or cell[0] is self._collective.input._store:
                raise op.action.error(
                    f"member {rank} writes over {_named(cell)}. Each place is written once."
                )
            self._require_position(rank, op, content, position)
            self._memory[rank][cell] = content

    def _cells(self, rank: int, op: _Op, place: _Place) -> Iterator[tuple[Cell, int]]:
        parts, store = place.parts, place.parts._store
        first, end = map(self._cuts.index, parts._share)
        gaps = parts._position_step > 1 or end - first < len(self._cuts) - 1
        if self._collective._meaning.flat and place.length > 1 and gaps:
            raise op.action.error(
                f"in {self._collective._meaning.name}, several parts at once must be whole "
                "neighbours."
            )
        for number in range(place.length):
            index = place.first + number * parts._index_step
            if not (0 <= index < store.parts and 0 <= place.slot < store.slots):
                name = _named((store, place.slot, index, 0))
                raise op.action.error(f"member {rank} has no {name}.")
            position = place.position + number * parts._position_step
            for stretch in range(first, end):
                yield (store, place.slot, index, stretch), position

    def _require_alike(self, rank: int, op: _Op, a: _Place, b: _Place, what: str) -> None:
        if (a.length, a.parts._share) != (b.length, b.parts._share):
            sizes = [_extent(each) for each in (a, b)]
            raise op.action.error(f"member {rank} names {sizes[0]}, but {what} is {sizes[1]}.")

    def _require_position(self, rank: int, op: _Op, content: PartialSum, position: int) -> None:
        """Parts of one vector may differ in length."""
        if self._collective._meaning.flat and content.part != position:
            raise op.action.error(
                f"member {rank} has {_spelled(content)} in a place named for part {position}."
            )

    def _whole(self, parts: Parts, rank: int) -> Iterator[tuple[Cell, int]]:
        store = parts._store
        for index in range(store.parts):
            for stretch in range(len(self._cuts) - 1):
                yield (store, 0, index, stretch), index if store.parts == self._size else rank

    def _require_result(self, rank: int) -> None:
        collective = self._collective
        for cell, part in self._whole(collective.output, rank):
            found = self._memory[rank].get(cell)
            wanted = collective._meaning.result(rank, part, self._size, collective.root)
            if found != wanted:
                raise ProgramError(
                    f"This is not {collective._meaning.name}: member {rank} ends with "
                    f"{_spelled(found) if found else 'nothing'} in {_named(cell)}, "
                    f"instead of {_spelled(wanted)}."
                )


def _numbers(parts: Parts) -> list[Any]:
    return [0 if parts._slot is None else parts._slot, parts._index, parts._position, parts.count]


def _extent(place: _Place) -> str:
    first, end = place.parts._share
    share = f"the share from {first} to {end} of " * (end - first < 1)
    return f"{share}{place.length} part{'s' * (place.length != 1)}"


def _named(cell: Cell) -> str:
    store, slot, index, _ = cell
    if store.name.startswith("scratch"):
        return f"part {index} of slot {slot} of {store.name}"
    return f"{store.name}[{index}]"


def _spelled(content: PartialSum) -> str:
    members = [str(n) for n in range(content.members.bit_length()) if content.members >> n & 1]
    listed = ", ".join(members) if len(members) <= 8 else f"{len(members)} members"
    return f"part {content.part} from {listed}"
