"""Finds operands that conflict with an unordered one, and reads of bytes that nothing has written.

Each unit's buffer has a tree of the distinct operands that write it, and one of those that only
read. A leaf keeps its operand's latest use by each queue and line. A node keeps a bounding box and,
once a search has found one, a witness: an instruction whose end implies that of every use below.
So a search leaves out what is far away and what is long past.
"""

import numpy as np

from maiaray.emulator.checks.bounding_boxes import RANGES, bounding_boxes
from maiaray.emulator.checks.history import History, Integers
from maiaray.emulator.checks.vector_clocks import Clocks
from maiaray.emulator.checks.windows import ByteWindow, first_gap, intersect, strided
from maiaray.emulator.isa.program import MAX_AXES
from maiaray.emulator.trace.words import INEXACT, READS, WRITES, Columns

_READS, _WRITES, _INEXACT, _AXES = READS, WRITES, INEXACT, MAX_AXES
_BOX = 2 * RANGES
_WITNESS, _PARENT, _RIGHT, _NODE = range(_BOX, _BOX + 4)
"""A node's words after its box. Its left child follows it. A leaf's right is ~operand."""

_UNUSED, _UNKNOWN = -1, -2
"""Witnesses that are no instruction."""

_RECENT = 16
"""So many windows that are known to be written are tried before the whole tree is."""

Use = tuple[int, int]
"""An instruction and an operand."""


class Accesses:
    clocks: Clocks
    """Set by the happens-before pass, whose clocks `perform` is given."""

    def __init__(
        self, history: History, operands: Columns, uses: Integers, filled: Integers
    ) -> None:
        """`uses` are instructions over operands. `filled` is 1 for a buffer that starts written."""
        self.races: dict[tuple[int, int], tuple[Use, Use]] = {}
        """The first for each pair of lines."""
        self.unwritten: dict[tuple[int, int], tuple[Use, int]] = {}
        """For each line and buffer, the first such read and its first such byte."""
        self._slot, self._tick, self._receipt = history.slot, history.tick, history.receipt
        lines = [each.source for each in history.program.instructions]
        self._row, self._line = history.row, np.array(lines, np.int64)
        mode, buffer = operands["mode"].copy(), operands["buffer"].copy()
        self._mode, self._buffer = mode, buffer
        self._settled = filled[buffer] | (mode & READS == 0) | (mode & INEXACT != 0)
        """The operand needs no further test for unwritten bytes."""
        shape = [f"{word}{axis}" for axis in range(MAX_AXES) for word in ("stride", "count")]
        self._shapes = np.stack([operands[each] for each in ("item_bytes", *shape)], axis=1)
        self._boxes = bounding_boxes(operands).ravel()
        self._windows: list[ByteWindow | None] = [None] * len(mode)
        self._recent: dict[int, list[ByteWindow]] = {}
        self._latest = np.full(len(mode), -1, np.int64)
        """An operand's list of uses, which is linked through `_older`."""
        self._user, self._older = np.empty((2, uses.shape[1]), np.int64)
        self._link_uses(history.count, uses[0], uses[1])
        self._build_trees(operands)

    def _link_uses(self, count: int, instructions: Integers, operands: Integers) -> None:
        self._operand = operands
        self._first_use = np.full(count, -1, np.int64)
        self._next_use = np.empty(len(operands), np.int64)
        for use in range(len(operands) - 1, -1, -1):
            self._next_use[use] = self._first_use[instructions[use]]
            self._first_use[instructions[use]] = use

    def _build_trees(self, operands: Columns) -> None:
        units, buffers = (operands[word].max(initial=0) + 1 for word in ("unit", "buffer"))
        place = (operands["chip"] * buffers + operands["buffer"]) * units + operands["unit"]
        places, place = np.unique(place, return_inverse=True)
        tree = place * 2 + (operands["mode"] & WRITES != 0)
        self._order = np.lexsort((operands["offset_bytes"], tree))
        firsts = np.searchsorted(np.sort(tree), np.arange(2 * len(places) + 1)).tolist()
        # Node 0 is the tree without leaves, and the parent of every root.
        self._nodes = np.full((2 * len(tree) + 1) * _NODE, _UNUSED, np.int64)
        self._next_node = _NODE
        self._leaf = np.empty(len(tree), np.int64)
        roots = np.zeros(2 * len(places), np.int64)
        for each in range(len(roots)):
            if firsts[each] < firsts[each + 1]:
                roots[each] = self._build_node(firsts[each], firsts[each + 1], 0)
        self._readers, self._writers = roots[place * 2], roots[place * 2 + 1]

    def _build_node(self, first: int, end: int, parent: int) -> int:
        node = self._next_node
        self._next_node += _NODE
        self._nodes[node + _PARENT] = parent
        if end - first == 1:
            operand = self._order[first]
            self._leaf[operand] = node
            self._nodes[node + _RIGHT] = ~operand
            for word in range(_BOX):
                self._nodes[node + word] = self._boxes[operand * _BOX + word]
            return node
        left = self._build_node(first, (first + end) >> 1, node)
        right = self._build_node((first + end) >> 1, end, node)
        self._nodes[node + _RIGHT] = right
        for word in range(_BOX):
            a, b = self._nodes[left + word], self._nodes[right + word]
            self._nodes[node + word] = max(a, b) if word & 1 else min(a, b)
        return node

    def perform(self, instruction: int, clock: int) -> None:
        self._instruction, self._clock = instruction, clock
        use = self._first_use[instruction]
        while use >= 0:
            if not self._settled[self._operand[use]]:
                self._require_written(self._operand[use])
            use = self._next_use[use]
        use = self._first_use[instruction]
        while use >= 0:
            operand = self._operand[use]
            mode = self._mode[operand]
            if not mode & _INEXACT:
                self._search(self._writers[operand], operand)
                if mode & _WRITES:
                    self._search(self._readers[operand], operand)
            self._enter(use, operand)
            use = self._next_use[use]

    def first_unwritten(self, operand: int) -> int:
        """The first byte of an operand that nothing has written so far, or -1."""
        window, root = self._window(operand), self._writers[operand]
        gap = first_gap(window, self._recent.get(root, []), 0, window.end_byte)
        if gap >= 0:
            covers: list[ByteWindow] = []
            self._collect(root, operand, covers)
            gap = first_gap(window, covers, 0, window.end_byte)
        return gap

    def is_ever_written(self, operand: int) -> bool:
        """Whether the launch writes any of an operand's buffer in that unit."""
        return bool(self._writers[operand])

    def _require_written(self, operand: int) -> None:
        key = (self._line[self._row[self._instruction]], self._buffer[operand])
        if key in self.unwritten:
            return
        gap = self.first_unwritten(operand)
        if gap >= 0:
            self.unwritten[key] = ((self._instruction, operand), gap)
        else:
            self._settled[operand] = 1
            self._remember(operand)

    def _remember(self, operand: int) -> None:
        recent = self._recent.setdefault(self._writers[operand], [])
        recent.insert(0, self._window(operand))
        if len(recent) > _RECENT:
            recent.pop()

    def _collect(self, node: int, operand: int, covers: list[ByteWindow]) -> None:
        if self._nodes[node + _WITNESS] == _UNUSED or not self._is_near(node, operand):
            return
        right = self._nodes[node + _RIGHT]
        if right < 0:
            covers.append(self._window(~right))
        else:
            self._collect(node + _NODE, operand, covers)
            self._collect(right, operand, covers)

    def _enter(self, use: int, operand: int) -> None:
        known = self._latest[operand]
        if known < 0 and self._mode[operand] & _WRITES:
            self._remember(operand)
        while known >= 0 and not self._supersedes(self._user[known]):
            known = self._older[known]
        if known < 0:
            known = use
            self._older[use] = self._latest[operand]
            self._latest[operand] = use
        self._user[known] = self._instruction
        node = self._leaf[operand]
        while node and self._nodes[node + _WITNESS] != _UNKNOWN:
            self._nodes[node + _WITNESS] = _UNKNOWN
            node = self._nodes[node + _PARENT]

    def _search(self, node: int, operand: int) -> int:
        """Report the races of an operand with the uses below a node. Returns their witness."""
        witness: int = self._nodes[node + _WITNESS]
        if witness == _UNUSED or (witness >= 0 and self._has_ended(witness)):
            return witness
        if not self._is_near(node, operand):
            return _UNKNOWN
        right = self._nodes[node + _RIGHT]
        if right < 0:
            witness = self._compare(~right, operand)
        else:
            witness = self._both(self._search(node + _NODE, operand), self._search(right, operand))
        if witness != _UNKNOWN:
            self._nodes[node + _WITNESS] = witness
        return witness

    def _compare(self, other: int, operand: int) -> int:
        if self._mode[other] & _INEXACT:
            return self._instruction
        witness, use = _UNUSED, self._latest[other]
        while use >= 0:
            user = self._user[use]
            # Receives overlap, but their results appear in the order of their queue.
            if self._slot[user] == self._slot[self._instruction] or self._has_ended(user):
                witness = self._both(witness, user)
            elif intersect(self._window(other), self._window(operand)):
                witness = _UNKNOWN
                a, b = self._line[self._row[user]], self._line[self._row[self._instruction]]
                lines = (min(a, b), max(a, b))
                if lines not in self.races:
                    self.races[lines] = ((user, other), (self._instruction, operand))
            else:
                return _UNKNOWN
            use = self._older[use]
        return witness

    def _both(self, a: int, b: int) -> int:
        if a == _UNKNOWN or b == _UNKNOWN:
            return _UNKNOWN
        if a == _UNUSED or b == _UNUSED or self._in_line(a, b):
            return max(a, b)
        return self._instruction

    def _supersedes(self, earlier: int) -> bool:
        """Whether every later race of an earlier use will be reported for this one anyway."""
        if self._row[earlier] != self._row[self._instruction]:
            return False
        return self._in_line(earlier, self._instruction)

    def _in_line(self, a: int, b: int) -> bool:
        """Whether the later one's end, however it becomes known, implies the earlier one's."""
        return bool(
            self._slot[a] == self._slot[b]
            and self._slot[self._receipt[a]] == self._slot[self._receipt[b]]
        )

    def _has_ended(self, instruction: int) -> bool:
        if self.clocks.ticks[self._clock + self._slot[instruction]] >= self._tick[instruction]:
            return True
        receipt = self._receipt[instruction]
        return bool(self.clocks.ticks[self._clock + self._slot[receipt]] >= self._tick[receipt])

    def _is_near(self, node: int, operand: int) -> bool:
        box = operand * _BOX
        for low in range(0, _BOX, 2):
            if self._nodes[node + low] >= self._boxes[box + low + 1]:
                return False
            if self._boxes[box + low] >= self._nodes[node + low + 1]:
                return False
        return True

    def _window(self, operand: int) -> ByteWindow:
        window = self._windows[operand]
        if window is None:
            axes = []
            for axis in range(_AXES):
                count = self._shapes[operand, 2 + 2 * axis]
                if count > 1:
                    axes.append((self._shapes[operand, 1 + 2 * axis], count))
            window = strided(self._boxes[operand * _BOX], self._shapes[operand, 0], axes)
            self._windows[operand] = window
        return window
