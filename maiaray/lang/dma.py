"""The DMA engines of the device, the clusters and the tiles."""

from typing import Literal, Self, Unpack

from maiaray.emulator.isa.expr import Int, maximum
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import EngineKind, Opcode, Queue, Requirement
from maiaray.lang.argument_checks import fixed, refuse, require, require_rounding
from maiaray.lang.engines import EngineQueue, SyncOptions
from maiaray.lang.tensor import Tensor, require_shape
from maiaray.numerics.formats import int32
from maiaray.systems.units import PS_PER_S


class Dma(EngineQueue):
    """A unit's first DMA engine. `dma[1]` is the second.

    Where moves meet, the one of higher `priority` goes first.
    """

    def __getitem__(self, lane: int) -> Self:
        return type(self)(
            self._draft, Queue(self._queue.level, EngineKind.DMA, fixed(lane, "a DMA engine"))
        )

    def pause(self, time_ps: int, **options: Unpack[SyncOptions]) -> None:
        """Keep this engine from its next instruction, for the cycles nearest to that time."""
        if not 0 <= fixed(time_ps, "a pause") <= PS_PER_S:
            refuse(f"a pause is from 0 to {PS_PER_S} picoseconds, not {time_ps}.")
        clock = self._draft.system.clock
        clock_hz = clock.cluster_hz(0) if self._queue.level else clock.network_hz
        cycles = (int(time_ps) * clock_hz + PS_PER_S // 2) // PS_PER_S
        self._issue(Opcode.PAUSE, [], [], (cycles,), (), options)

    def copy(
        self,
        source: Tensor,
        target: Tensor,
        *,
        transpose: bool = False,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        saturate: bool | None = None,
        priority: int = 0,
        **options: Unpack[SyncOptions],
    ) -> None:
        """Move a tensor of up to four axes.

        A tile's DMA also reaches a neighbouring tile, converts to the target's format, and with
        `transpose` swaps the last two axes.
        """
        self._own(source, target, neighbours=True)
        require_rounding(rounding, saturate)
        shape = source.shape
        if fixed(transpose, "`transpose`"):
            if len(shape) < 2:
                refuse("a transpose needs at least two axes.")
            shape = (*shape[:-2], shape[-1], shape[-2])
        requirements = require_shape(target.shape, shape, "the target")
        # As the target's own, this need not hold for an empty move, such as the last tile's.
        target = target._requiring(self._adjacent(source, target))
        stochastic = rounding == "stochastic"
        reshaping = (bool(transpose), stochastic, -1 if saturate is None else saturate)
        arguments = () if reshaping == (False, False, -1) else reshaping
        self._issue(
            Opcode.COPY, [source], [target], arguments, requirements, options, priority=priority
        )

    def gather(
        self,
        table: Tensor,
        indices: Tensor,
        target: Tensor,
        *,
        first_row: Int = 0,
        fill: bool = False,
        priority: int = 0,
        **options: Unpack[SyncOptions],
    ) -> None:
        """`target[i] = table[indices[i] - first_row]`. With `fill`, missing rows are zeros."""
        self._indexed(Opcode.GATHER, table, indices, target, (first_row, fill), priority, options)

    def scatter(
        self,
        source: Tensor,
        indices: Tensor,
        table: Tensor,
        *,
        first_row: Int = 0,
        skip: bool = False,
        priority: int = 0,
        **options: Unpack[SyncOptions],
    ) -> None:
        """`table[indices[i] - first_row] = source[i]`. With `skip`, missing rows are left out."""
        self._indexed(Opcode.SCATTER, table, indices, source, (first_row, skip), priority, options)

    def _indexed(
        self,
        opcode: Opcode,
        table: Tensor,
        indices: Tensor,
        rows: Tensor,
        arguments: tuple[Int, bool],
        priority: int,
        options: SyncOptions,
    ) -> None:
        self._own(table, indices, rows)
        if indices.dtype is not int32 or len(indices.shape) != 1 or table.dtype is not rows.dtype:
            refuse(
                "a gather or scatter takes one axis of int32 indices, and keeps the table's format."
            )
        if len(table.shape) == 1 and table.dtype.group > 1:
            refuse(f"single elements of {table.dtype} cannot be chosen, only rows.")
        gathers = opcode == Opcode.GATHER
        source, target, what = (table, rows, "target") if gathers else (rows, table, "source")
        fits = require_shape(rows.shape, (indices.shape[0], *table.shape[1:]), f"the {what}")
        self._issue(
            opcode, [source, indices], [target], arguments, fits, options, priority=priority
        )

    def _adjacent(self, source: Tensor, target: Tensor) -> tuple[Requirement, ...]:
        if self._queue.level != Level.TILE:
            return ()
        in_tiles = [each for each in (source, target) if each._block.storage.level == Level.TILE]
        others = [each for each in in_tiles if each._scope < Level.TILE]
        if not others:
            return ()
        if len(others) == len(in_tiles):
            refuse("a tile's DMA moves to or from that tile's SRAM.")
        distance = others[0]._unit - Level.TILE.own_unit(self._draft.system.chip)
        message = "a tile's DMA reaches only its neighbours, not a tile {} away."
        return require(maximum(distance, -distance) <= 1, message, distance)


class DeviceDma(Dma):
    """Moves between HBM, the host's memory, and any cluster's SRAM, named with `at`."""

    def multicast(
        self, source: Tensor, target: Tensor, *, priority: int = 0, **options: Unpack[SyncOptions]
    ) -> None:
        """Read `source` once, and write it to `target` in every cluster's SRAM."""
        self._own(source, target)
        targets = target._in_every_cluster("multicast")
        alike = require_shape(target.shape, source.shape, "the target")
        self._issue(Opcode.COPY, [source], targets, (), alike, options, priority=priority)
