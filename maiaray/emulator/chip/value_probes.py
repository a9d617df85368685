"""Looks at values as instructions end. It changes no time."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.chip.bound_operands import BoundOperands
from maiaray.emulator.chip.places import unit_at
from maiaray.emulator.isa.program import PLACE_BITS, Program
from maiaray.numerics.formats import Array
from maiaray.systems.schema import ChipLayout
from maiaray.systems.units import PS_PER_S, format_time


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A watched tensor, as it was when an instruction ended."""

    name: str
    chip: int
    unit: str
    instruction: int
    time_s: float
    values: Array


class Probes:
    def __init__(self, chip: int, layout: ChipLayout, stops_at_nan: bool) -> None:
        self.stops_at_nan = stops_at_nan
        self._snapshots: list[Snapshot] = []
        self._chip = chip
        self._layout = layout
        self._taken: Counter[tuple[str, str]] = Counter()

    def drain(self) -> list[Snapshot]:
        drained, self._snapshots = self._snapshots, []
        return drained

    def inspect(self, program: Program, running: BoundOperands, now_ps: int) -> None:
        instruction = program.instructions[running.row]
        level, index = unit_at(running.identity % (1 << PLACE_BITS), self._layout)
        unit = level.unit_name(index, self._layout)
        first_watched = running.reads + len(instruction.outputs)
        for operand, (name, _, most) in enumerate(instruction.watches, first_watched):
            if self._taken[name, unit] < most:
                self._taken[name, unit] += 1
                values = np.array(running.read_exact(operand))
                self._snapshots.append(
                    Snapshot(name, self._chip, unit, running.identity, now_ps / PS_PER_S, values)
                )
        for operand, output in enumerate(instruction.outputs if self.stops_at_nan else ()):
            found = np.isnan(running.read(running.reads + operand))
            if found.any():
                first = tuple(np.argwhere(found)[0].tolist())
                raise program.sources[instruction.source].error(
                    f"the first NaN is written at {format_time(now_ps)}, to "
                    f"{program.buffers[output.buffer].name} at {first} of the output, where "
                    f"{found.sum()} of {found.size} are NaN.",
                    "nan",
                    f"chip {self._chip}, {unit}",
                )
