"""Buffers, rings and semaphores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from maiaray.emulator.isa.expr import VOLATILE, Int, round_up, variable
from maiaray.emulator.isa.program import Requirement, Signal, Wait
from maiaray.lang.argument_checks import refuse, require, require_format, require_within, whole
from maiaray.lang.draft import Draft
from maiaray.lang.other_units import other_unit
from maiaray.lang.statements import SlotBlock, Storage, Take
from maiaray.lang.tensor import Tensor, as_shape, packed_strides
from maiaray.numerics.formats import Format

ALIGNMENT_BYTES = 4
"""Lets a block of any format follow one of any other."""


def window(
    draft: Draft, block: SlotBlock, offset_bytes: Int, shape: Int | Sequence[Int], dtype: Format
) -> Tensor:
    level, lengths = block.storage.level, as_shape(shape)
    require_format(dtype)
    sized: tuple[Requirement, ...] = ()
    for length in lengths:
        sized += require(length >= 0, "a length is {}.", length)
    strides, unit = packed_strides(lengths, dtype)[1], level.own_unit(draft.system.chip)
    return Tensor(lengths, dtype, draft, block, unit, level, offset_bytes, strides, sized)


class Ring:
    """Slots that are used in turn, so that one block is filled while another is worked on."""

    def __init__(self, draft: Draft, storage: Storage, shape: Sequence[Int], dtype: Format) -> None:
        self._draft = draft
        self._storage = storage
        self._shape = shape
        self._dtype = dtype

    @property
    def slot_bytes(self) -> int:
        return self._storage.slot_bytes

    def next(self, shape: Sequence[Int] | None = None, dtype: Format | None = None) -> Tensor:
        """The next slot, as the ring's own kind of block or any other that fits."""
        return self.next_parts([(self._shape if shape is None else shape, dtype or self._dtype)])[0]

    def next_parts(self, parts: Sequence[tuple[Sequence[Int], Format]]) -> list[Tensor]:
        """The next slot, divided into tensors of these shapes and formats."""
        draft, storage = self._draft, self._storage
        register = draft.registers(1) if storage.depth > 1 else None
        slot = variable(register or 0, 0, storage.depth - 1, depth=VOLATILE)
        taken = Take(storage=storage, **draft.origin())
        draft.append(taken)
        block = SlotBlock(storage, slot, register, draft.open_loops[-1], taken)
        storage.blocks.append(block)
        tensors = []
        used: Int = 0
        for shape, dtype in parts:
            used = round_up(used, ALIGNMENT_BYTES)
            tensor = window(draft, block, slot * storage.slot_bytes + used, shape, dtype)
            used = used + tensor.size_bytes
            message = f"a block of {{}} B does not fit the {{}} B slots of {tensor._quoted_name}."
            fits = require_within(used <= storage.slot_bytes, message, used, storage.slot_bytes)
            tensors.append(tensor._requiring(fits))
        return tensors


@dataclass(frozen=True, eq=False)
class Condition:
    """A wait or a signal, with an amount."""

    _draft: Draft
    _condition: Wait | Signal
    _requirements: tuple[Requirement, ...]


@dataclass(frozen=True, eq=False)
class Semaphore:
    """A counter in every unit of a level. Given as a wait or a signal, it counts by 1."""

    _draft: Draft
    _number: int
    _unit: Int
    _element: Int = 0
    _requirements: tuple[Requirement, ...] = ()
    _chip: Int | None = None

    def __getitem__(self, element: Int) -> "Semaphore":
        count = self._draft.semaphores[self._number].count_per_unit
        element = whole(element)
        within = require_within(
            (element >= 0) * (element < count), "there is no semaphore {} of {}.", element, count
        )
        return replace(self, _element=element, _requirements=self._requirements + within)

    def at(
        self, *, chip: Int | None = None, cluster: Int | None = None, tile: Int | None = None
    ) -> "Semaphore":
        """The same semaphore in another unit. One on another `chip`, a rank, only takes signals."""
        other = self
        if chip is not None:
            known = self._draft.require_rank(chip)
            other = replace(self, _chip=whole(chip), _requirements=self._requirements + known)
            if cluster is None and tile is None:
                return other
        level = self._draft.semaphores[self._number].level
        unit, _, within = other_unit(self._draft.system.chip, level, cluster, tile)
        return replace(other, _unit=unit, _requirements=other._requirements + within)

    def take(self, amount: Int = 1) -> Condition:
        """Wait until the count reaches `amount`, and subtract that."""
        return self.reach(amount, take=amount)

    def reach(self, threshold: Int, *, take: Int = 0) -> Condition:
        """Wait until the count reaches `threshold`, and subtract `take`."""
        if self._chip is not None:
            refuse("a semaphore on another chip can be signalled, but not awaited.")
        threshold, take = whole(threshold), whole(take)
        message = "a wait for {} cannot subtract {}."
        sound = require((take >= 0) * (take <= threshold), message, threshold, take)
        wait = Wait(self._number, self._unit, self._element, threshold, take)
        return Condition(self._draft, wait, self._requirements + sound)

    def give(self, amount: Int = 1) -> Condition:
        """Add `amount` when the instruction ends."""
        amount = whole(amount)
        sound = require(amount >= 0, "a signal cannot add {}.", amount)
        chip = -1 if self._chip is None else self._chip
        signal = Signal(self._number, self._unit, self._element, amount, chip)
        return Condition(self._draft, signal, self._requirements + sound)
