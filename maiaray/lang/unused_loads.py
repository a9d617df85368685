"""Drops a load from the levels that never use its value."""

from maiaray.emulator.isa.expr import Variable, high, variables
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Opcode
from maiaray.lang.draft import Draft
from maiaray.lang.statements import Issue, Loop, Statement, Storage, Take
from maiaray.lang.wait_inference import disturb


def drop_unused_loads(draft: Draft) -> None:
    _Survey(draft).prune([draft.root])


class _Survey:
    """Walks a kernel backwards, so that it meets each use of a register before its load."""

    def __init__(self, draft: Draft) -> None:
        self._root = draft.root
        self._known_followers: dict[Storage, set[Level]] = {}
        self._needed: list[set[Variable]] = [set() for _ in Level]

    def prune(self, loops: list[Loop]) -> set[Level]:
        """Gives the levels whose control processors walk the innermost of `loops`."""
        loop, levels = loops[-1], set()
        for position, node in reversed(list(enumerate(loop.body))):
            if isinstance(node, Loop):
                levels |= self.prune([*loops, node])
            elif isinstance(node, Take):
                levels |= self._followers(node.storage)
            elif isinstance(node, Issue):
                level, register = node.instruction.queue.level, _loaded(node)
                before = _loaded(loop.body[position - 1]) if position else None
                needed = (each.register for each in self._needed[level])
                if register and register == before and register not in needed:
                    _remove(node, loops)
                    self._known_followers.clear()
                    continue
                levels.add(level)
                self._needed[level] |= variables(node.instruction)
        for block, uses in loop.uses.items():
            if disturb(uses, uses):
                levels |= self._followers(block.storage)
        for level in levels:
            self._needed[level] |= variables(loop.count)
        return levels

    def _followers(self, storage: Storage) -> set[Level]:
        """The levels whose control processors track a storage's current slot."""
        if storage not in self._known_followers:
            uses = (use for block in storage.blocks for use in self._root.uses.get(block, ()))
            self._known_followers[storage] = {use.queue.level for use in uses} | storage.watchers
        return self._known_followers[storage]


def _loaded(node: Statement) -> int | None:
    if isinstance(node, Issue) and node.instruction.opcode == Opcode.LOAD:
        return high(node.instruction.arguments[0])
    return None


def _remove(node: Issue, loops: list[Loop]) -> None:
    loops[-1].body.remove(node)
    for block, (use,) in node.uses.items():
        for loop in loops:
            loop.uses[block].remove(use)
