"""Infers the waits that make a kernel behave as if its instructions ran in the order written.

The uses of a block fall into stages: runs of uses that cannot disturb each other. Each slot has
one semaphore that only grows. A queue signals it when its part of a stage is done, and before its
next part waits until it equals the signals of all earlier stages, which the control processors
count in a register. A stage cannot start before the last has ended, so counts from different
stages never mix, however many queues and units take part.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from maiaray.emulator.isa.expr import VOLATILE, high, register_at, variable
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Queue, RingRegisters, Semaphores, Signal, Wait
from maiaray.lang.draft import Draft
from maiaray.lang.statements import Loop, SlotBlock, Statement, Storage, Take, Use


def infer_waits(draft: Draft) -> None:
    for storage in draft.storages:
        uses = [use for block in storage.blocks for use in draft.root.uses.get(block, ())]
        if not uses and not storage.watchers:
            continue
        scope = min((use.scope for use in uses), default=storage.level)
        levels = sorted({use.queue.level for use in uses})
        cursor = _advance_ring(draft, storage, scope, sorted({*levels, *storage.watchers}))
        slots = tuple(block.register for block in storage.blocks if block.register is not None)
        ring = RingRegisters(storage.depth, cursor, slots, -1, -1)
        if not storage.manual and disturb(uses, uses):
            counter = Semaphores(storage.name, scope, storage.depth, inferred=True)
            tickets = _Tickets(
                draft, scope, levels, draft.add_semaphores(counter), draft.registers(storage.depth)
            )
            for block in storage.blocks:
                tickets.order(block, block.home)
            ring = ring._replace(semaphores=tickets.semaphores, tickets=tickets.first_register)
        draft.rings.append(ring)


def _advance_ring(draft: Draft, storage: Storage, scope: Level, levels: Sequence[Level]) -> int:
    """Gives the cursor's register."""
    cursor = draft.registers(1) if storage.depth > 1 else -1
    for block in storage.blocks:
        if block.taken is None:
            continue
        _require_agreement(draft, storage, scope, block.home, block.taken)
        _require_unspent(draft, block, block.taken)
        if block.register is not None:
            current = variable(cursor, 0, storage.depth - 1, depth=VOLATILE)
            for level in levels:
                block.taken.afterwards.append((level, block.register, current))
                block.taken.afterwards.append((level, cursor, (current + 1) % storage.depth))
    return cursor


def disturb(earlier: Iterable[Use], later: Sequence[Use]) -> bool:
    return any(_conflict(a, b) for a in earlier for b in later)


def _conflict(a: Use, b: Use) -> bool:
    if not (a.writes or b.writes):
        return False
    if a.queue == b.queue and a.queue.level == a.scope == b.scope:
        return False
    # The units and iterations of one instruction are taken to write apart from each other.
    return a.instruction != b.instruction or a.reads


@dataclass(frozen=True)
class _Tickets:
    draft: Draft
    scope: Level
    levels: Sequence[Level]
    semaphores: int
    first_register: int

    def order(self, block: SlotBlock, loop: Loop) -> None:
        stage: list[Statement] = []
        for node in loop.body:
            if not (uses := node.uses.get(block)):
                continue
            staged = (use for member in stage for use in member.uses[block])
            nested = isinstance(node, Loop) and disturb(uses, uses)
            if nested or disturb(staged, uses):
                self._close(block, stage)
                stage = []
            if nested and isinstance(node, Loop):
                _require_agreement(self.draft, block.storage, self.scope, node, node)
                self.order(block, node)
            else:
                stage.append(node)
        self._close(block, stage)

    def _close(self, block: SlotBlock, stage: Sequence[Statement]) -> None:
        if not stage:
            return
        layout = self.draft.system.chip
        unit = self.scope.own_unit(layout)
        expected = register_at(self.first_register, block.slot)
        parts: dict[Queue, list[Statement]] = {}
        for node in stage:
            for use in node.uses[block]:
                parts.setdefault(use.queue, []).append(node)
        for queue, nodes in parts.items():
            nodes[0].waits.append((queue, Wait(self.semaphores, unit, block.slot, expected, 0)))
            nodes[-1].signals.append((queue, Signal(self.semaphores, unit, block.slot, 1)))
        signals = sum(queue.level.units(layout) // self.scope.units(layout) for queue in parts)
        register = self.first_register + block.slot
        stage[-1].afterwards += [(level, register, expected + signals) for level in self.levels]


def _require_agreement(
    draft: Draft, storage: Storage, scope: Level, loop: Loop, node: Statement
) -> None:
    if loop.level > scope:
        differing = loop.level.name.lower()
        raise draft.source_at(node.source).error(
            f"{storage.name} is shared between {differing}s, so "
            f"they must all hand it on equally often, but this loop or condition differs from "
            f"{differing} to {differing}. Give them one count, and empty slices where there is "
            "no work."
        )


def _require_unspent(draft: Draft, block: SlotBlock, taken: Take) -> None:
    """Refuse a block that is used after its ring has come round to its slot again."""
    body = block.home.body
    later_takes = 0
    unmet = len(block.home.uses.get(block, ()))
    for node in body[body.index(taken) + 1 :]:
        if not unmet:
            return
        unmet -= len(node.uses.get(block, ()))
        later_takes += _takes(node, block.storage)
        if block in node.uses and later_takes >= block.storage.depth:
            raise draft.source_at(node.source).error(
                f"the block that {draft.source_at(taken.source)} "
                f"took from {block.storage.name} has been given out again by now. Make the ring "
                f"deeper than {later_takes}."
            )


def _takes(node: Statement, storage: Storage) -> int:
    if isinstance(node, Loop):
        return high(node.count) * sum(_takes(inner, storage) for inner in node.body)
    return int(isinstance(node, Take) and node.storage is storage)
