"""The state of a kernel while it is being written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from maiaray.emulator.isa.expr import Int, Variable, high, variable, variables
from maiaray.emulator.isa.levels import FIRST_FREE_REGISTER, Level
from maiaray.emulator.isa.program import (
    Buffer,
    Instruction,
    Requirement,
    RingRegisters,
    RunParameter,
    Semaphores,
    SourceLine,
    Watch,
)
from maiaray.emulator.isa.vector import VectorProgram
from maiaray.errors import ProgramError
from maiaray.lang.argument_checks import caller, refuse, require, whole
from maiaray.lang.statements import Issue, Loop, SlotBlock, Statement, Storage, Use
from maiaray.systems.schema import System

_LEVELS = tuple(Level)


class Draft:
    def __init__(self, name: str, system: System, chips: int) -> None:
        self.name = name
        self.chips = chips
        self.system = system
        self.buffers: list[Buffer] = []
        self.storages: list[Storage] = []
        self.semaphores: list[Semaphores] = []
        self.rings: list[RingRegisters] = []
        self.parameters: list[RunParameter] = []
        self.vector_programs: dict[VectorProgram, int] = {}
        self.labels = {name: 0}
        self.sources: dict[SourceLine, int] = {}
        self.register_count = FIRST_FREE_REGISTER
        self.label = 0
        self.occurrence: Int = 0
        self.credited: tuple[str, int] | None = None
        """The user's line for what is being written, where that is no longer on the stack."""
        self.translated: SourceLine | None = None
        """The line in another language that is being lowered, which stands for the stack's."""
        self.built = False
        self.failure: ProgramError | None = None
        """Why waits could not be inferred. The tree is left half done, so this is final."""
        self.root = Loop(count=1, register=0, depth=0, level=Level.DEVICE, **self.origin())
        self.open_loops = [self.root]
        self._ended: set[Variable] = set()
        self._issued = 0
        self.unentered: SourceLine | None = None
        """A `when` that no `with` has opened yet."""

    def require_rank(self, rank: Int) -> tuple[Requirement, ...]:
        rank, message = whole(rank), "there is no chip {} among the kernel's {}."
        return require((rank >= 0) * (rank < self.chips), message, rank, self.chips)

    def origin(self) -> dict[str, Any]:
        line = self.translated or caller()
        if self.credited:
            line = line._replace(called_from=self.credited)
        source = self.sources.setdefault(line, len(self.sources))
        return {"source": source, "label": self.label, "occurrence": self.occurrence}

    def source_at(self, number: int) -> SourceLine:
        return list(self.sources)[number]

    def registers(self, count: int) -> int:
        self.register_count += count
        return self.register_count - count

    def add_semaphores(self, semaphores: Semaphores) -> int:
        self.semaphores.append(semaphores)
        return len(self.semaphores) - 1

    def add_storage(self, buffer: Buffer, depth: int, manual: bool) -> Storage:
        if any(buffer.name == other.name for other in self.buffers):
            refuse(f"there is already a buffer named {buffer.name!r}.")
        slot_bytes = buffer.size_bytes // depth
        self.storages.append(
            Storage(len(self.buffers), buffer.name, buffer.level, depth, slot_bytes, manual)
        )
        self.buffers.append(buffer)
        return self.storages[-1]

    def require_entered(self) -> None:
        if self.unentered is not None:
            raise self.unentered.error(
                "this condition does nothing. Write `with kernel.when(...):`."
            )

    def append(self, node: Statement) -> None:
        self.require_entered()
        if self.built:
            refuse("this kernel has been built or run, so it cannot grow any more.")
        self.open_loops[-1].body.append(node)

    def issue(
        self, instruction: Instruction, touched: Iterable[tuple[SlotBlock, bool, bool, Level]]
    ) -> None:
        """Add an instruction. `touched` has a block, whether it is read and written, its scope."""
        queue = instruction.queue
        level = max(self.open_loops[-1].level, self.level_of(instruction))
        if level > queue.level:
            refuse(
                f"a {queue.level.name.lower()}'s {queue.name} cannot depend on a value, loop or "
                f"condition that differs from {level.name.lower()} to {level.name.lower()}."
            )
        self._issued += 1
        merged: dict[SlotBlock, Use] = {}
        for block, reads, writes, scope in touched:
            _require_open(block)
            use = Use(self._issued, queue, reads, writes, scope)
            merged[block] = merged[block].joined(use) if block in merged else use
        node = Issue(instruction=instruction, **self.origin())
        self.append(node)
        for holder in (node, *self.open_loops):
            for block, use in merged.items():
                holder.uses.setdefault(block, []).append(use)

    def watch(self, watch: Watch, block: SlotBlock, requirements: tuple[Requirement, ...]) -> None:
        node = self.open_loops[-1].body[-1] if self.open_loops[-1].body else None
        if self.built or not isinstance(node, Issue) or not node.instruction.outputs:
            refuse("a watch comes right after an instruction that writes, in the same loop.")
        node.instruction = node.instruction._replace(
            watches=(*node.instruction.watches, watch),
            requirements=node.instruction.requirements + requirements,
        )
        level = node.instruction.queue.level
        if self.level_of(node.instruction) > level:
            refuse(f"after a {level.name.lower()}'s instruction, say whose {watch.name} with at().")
        self.follow(block, level)

    def follow(self, block: SlotBlock, level: Level) -> None:
        """Let a level's control processors know where a block is, without ordering anything."""
        _require_open(block)
        block.storage.watchers.add(level)

    def level_of(self, values: object) -> Level:
        """The coarsest level that knows a value, or all of those in nested tuples."""
        used = variables(values)
        if not used.isdisjoint(self._ended):
            refuse("this uses a value from a loop or condition that has ended.")
        return _LEVELS[max([each.level for each in used]) if used else 0]

    def new_variable(self, register: int, least: int, most: int, level: Level) -> Int:
        """A value that lives until the innermost open loop ends."""
        loop = self.open_loops[-1]
        value = variable(register, least, most, level, loop.depth, self.root.serial)
        loop.variables |= variables(value)
        return value

    def require_innermost(self, loop: Loop) -> None:
        if self.open_loops[-1] is not loop:
            raise self.source_at(self.open_loops[-1].source).error(
                "this loop was left early. Its body "
                "is recorded once for all iterations, so `break` and `return` cannot end it."
            )

    @contextmanager
    def loop(self, count: Int) -> Iterator[Int]:
        outer = self.open_loops[-1]
        level = max(outer.level, self.level_of(count))
        register = self.registers(2)
        loop = Loop(
            count=count, register=register, depth=outer.depth + 1, level=level, **self.origin()
        )
        self.append(loop)
        self.open_loops.append(loop)
        yield self.new_variable(register, 0, max(high(count) - 1, 0), level)
        # Not reached after a `break`, which the loop around it or building then reports.
        self.require_innermost(loop)
        self.open_loops.pop().open = False
        self._ended |= loop.variables


def _require_open(block: SlotBlock) -> None:
    if not block.home.open:
        refuse(f"this block of {block.storage.name} was taken in a loop that has ended.")
