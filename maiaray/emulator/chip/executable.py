"""A program decoded for one system. Chips that run the same program share it."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from maiaray.emulator.chip.decoding import ProgramDecoder
from maiaray.emulator.chip.idle_units import working_units
from maiaray.emulator.chip.places import clock_hz_at, place_of, unit_at
from maiaray.emulator.isa.expr import evaluate, high
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Program, SourceLine
from maiaray.emulator.isa.verify import verify
from maiaray.emulator.sim.clock import duration_ps
from maiaray.errors import ProgramError
from maiaray.systems.schema import System

ENDLESS_CREDIT = 1 << 62


class Position(NamedTuple):
    """Where a control processor is."""

    chip: int
    processor: int
    """Its index in `Executable.places`."""
    instruction: int
    """The last instruction that it has passed."""
    registers: Sequence[int]
    decoded: int
    """Instructions so far in this launch."""


class ActiveUnit(NamedTuple):
    """A unit that the program gives work."""

    place: int
    level: Level
    clock_hz: int
    issue_ps: int
    signal_ps: list[int]
    cluster: int
    tile: int
    """Within its cluster."""


class Executable:
    def __init__(self, program: Program, system: System, values: bool, recorded: bool) -> None:
        """Operands are decoded only as far as `values`, or a record of instructions, needs them."""
        verify(program, system)
        self.program = program
        self.system = system
        self.prioritised = any(each.priority for each in program.instructions)
        self.names_stacks = any(each.stacks or each.split for each in program.buffers)
        self.operations = program.first_operations[-1]
        self._number_semaphores()
        decoder = ProgramDecoder(program, system, self.first_semaphores, values, recorded)
        self.codes = [decoder.microcode(level) for level in Level]
        self.queues, self.timing, self.binding = decoder.queues, decoder.timing, decoder.binding
        self.places = [
            _place(level, unit, system)
            for level in Level
            for unit in working_units(program, level, system.chip)
        ]
        self.queue_count = sum(len(self.queues[each.level]) for each in self.places)
        self.word_count = sum(self.codes[each.level].word_count for each in self.places)
        self.credits = [ENDLESS_CREDIT] * len(Level)
        """By level: how many loop iterations a control processor may begin before an audit."""
        self.audit: Callable[[Position], int] = lambda _: ENDLESS_CREDIT
        """Refuses the launch, or gives the processor's next credit."""

    def processor_at(self, place: int) -> int:
        return [each.place for each in self.places].index(place)

    def semaphore_name(self, semaphore: int) -> str:
        group = self.semaphore_group(semaphore)
        return self.program.semaphores[group].name_of(semaphore - self.first_semaphores[group])

    def semaphore_group(self, semaphore: int) -> int:
        return bisect_right(self.first_semaphores, semaphore) - 1

    def unit_name(self, chip: int, place: int) -> str:
        level, unit = unit_at(place, self.system.chip)
        return f"chip {chip}, {level.unit_name(unit, self.system.chip)}"

    def source_of(self, instruction: int) -> SourceLine:
        return self.program.sources[self.program.instructions[instruction].source]

    def failure(
        self, chip: int, place: int, instruction: int, message: str, kind: str = "invalid"
    ) -> ProgramError:
        """An error at the instruction that a control processor is about to issue."""
        return self.source_of(instruction).error(message, kind, self.unit_name(chip, place))

    def refusal(
        self, chip: int, place: int, instruction: int, registers: Sequence[int]
    ) -> ProgramError:
        known = dict(enumerate(registers))
        requirements = self.program.instructions[instruction].requirements
        broken = next(each for each in requirements if not evaluate(each.holds, known))
        message = broken.message.format(*(evaluate(each, known) for each in broken.values))
        return self.failure(chip, place, instruction, message, broken.kind)

    def _number_semaphores(self) -> None:
        groups = self.program.semaphores
        sizes = [each.count_per_unit * each.level.units(self.system.chip) for each in groups]
        self.first_semaphores = [0, *accumulate(sizes)]
        self.initial_counts = array("q")
        for group, size in zip(groups, sizes, strict=True):
            self.initial_counts.extend([group.initial] * size)


def _place(level: Level, unit: int, system: System) -> ActiveUnit:
    place, control = high(place_of(level, unit, system.chip)), system.control
    clock_hz = clock_hz_at(place, system)
    issue_ps = duration_ps(control.issue_cycles, clock_hz)
    signal_cycles = (control.local_signal_cycles, control.remote_signal_cycles)
    signal_ps = [duration_ps(cycles, clock_hz) for cycles in signal_cycles]
    cluster, tile = divmod(unit, system.chip.tiles_per_cluster if level == Level.TILE else 1)
    return ActiveUnit(place, level, clock_hz, issue_ps, signal_ps, cluster, tile)
