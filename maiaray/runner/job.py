"""A model on one pool, or on one that prefills and one that decodes, and their launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from maiaray.emulator.isa.program import Program
from maiaray.errors import InputError
from maiaray.models.layers.step import Batch, Chunk, plan_batch
from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec
from maiaray.runner.deployment import Deployment, Options, Task
from maiaray.runner.expert_loads import expert_tables
from maiaray.runner.expert_routing import Integers
from maiaray.runner.input_preparation import (
    Feed,
    TableLoader,
    Tables,
    steering_tables,
    value_tables,
)
from maiaray.runner.kv_transfer import Transfers
from maiaray.runner.weight_loading import WeightLoader, Weights
from maiaray.systems import System
from maiaray.systems.wiring import Wiring

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Launch:
    phase: Phase
    pool: Deployment
    batch: Batch
    transfers: Transfers | None


class Job:
    def __init__(
        self,
        config: ModelSpec,
        fabric: System,
        pools: Sequence[tuple[Layout, System]],
        options: Options,
    ) -> None:
        self.config, self.options = config, options
        self.chips = _choose_chips([layout for layout, _ in pools], fabric)
        firsts = accumulate((layout.chips for layout, _ in pools), initial=0)
        self.pools = [
            Deployment(config, layout, system, options, self.chips, first)
            for first, (layout, system) in zip(firsts, pools, strict=False)
        ]
        self.prefill, self.decode = self.pools[0], self.pools[-1]
        self.kinds = [pool.system for pool in self.pools for _ in pool.chips]
        self._prompts: dict[int, int] = {}

    def reserve(self, prompts: list[int], totals: list[int], chunk: int) -> None:
        """For sequences with such prompts and such lengths in the end."""
        self._prompts = dict(enumerate(prompts))
        self.prefill.reserve(totals if self.prefill is self.decode else prompts, chunk)
        if self.prefill is not self.decode:
            self.decode.reserve(totals, 1)

    def plan(self, phase: Phase, chunks: Sequence[Chunk]) -> Launch:
        pool = self.prefill if phase == "prefill" else self.decode
        batch = plan_batch(self.config, pool.layout, chunks, self.options.micro_batches)
        if pool is self.decode:
            return Launch(phase, pool, batch, None)
        transfers = Transfers(pool, self.decode, batch, self._prompts)
        if not transfers.traffic.messages:
            return Launch(phase, pool, batch, None)
        batch = replace(batch, step=replace(batch.step, handed=transfers.traffic))
        return Launch(phase, pool, batch, transfers)

    def programs(self, launch: Launch) -> list[Program]:
        """By rank. Raises InputError if the model does not fit."""
        return [
            program
            for pool in self.pools
            for program in pool.programs(launch.phase, self.task(pool, launch))
        ]

    def task(self, pool: Deployment, launch: Launch) -> Task:
        if pool is launch.pool:
            return launch.batch.step
        return launch.transfers.traffic if launch.transfers else "idle"

    def tables(self, launch: Launch, counts: Integers | None, feed: Feed | None) -> TableLoader:
        """With a `feed`, the step's tokens also take their pages."""
        if feed:
            self._claim_pages(launch)
        tables = step_tables(launch.pool, launch.batch, counts, feed)
        if transfers := launch.transfers:
            for side in self.pools:
                for chip in side.chips:
                    own = tables.setdefault(chip.rank, {})
                    own |= transfers.tables(side, chip, bool(feed))
        return TableLoader(tables)

    def weights(self, checkpoint: Weights) -> WeightLoader:
        chips = {
            chip.rank: (chip.shard, dict(chip.shape.holdings), pool.plan.narrowing)
            for pool in self.pools
            for chip in pool.chips
        }
        return WeightLoader(checkpoint, self.config, chips)

    def weight_bytes(self) -> list[int]:
        """By rank."""
        return [chip.shape.weight_bytes for pool in self.pools for chip in pool.chips]

    def lines(self) -> Mapping[int, Sequence[int]]:
        """For each rank, those that its rows pass through: one in each stage."""
        return {
            chip.rank: [
                pool.plan.first_rank
                + pool.layout.chip(pool.layout.group(chip.place), stage, chip.place.shard)
                for stage in range(pool.layout.pp)
            ]
            for pool in self.pools
            for chip in pool.chips
        }

    def _claim_pages(self, launch: Launch) -> None:
        spans: dict[int, tuple[int, int]] = {}
        for chunk in (each for group in launch.batch.chunks for run in group for each in run):
            spans[chunk.sequence] = (spans.get(chunk.sequence, (chunk.start,))[0], chunk.stop)
        for sequence, (start, stop) in spans.items():
            launch.pool.tables_of(sequence).extend(sequence, start, stop)
            if launch.transfers:
                self.decode.tables_of(sequence).extend(sequence, self._prompts[sequence], stop)


def step_tables(
    pool: Deployment, batch: Batch, counts: Integers | None, feed: Feed | None
) -> dict[int, Tables]:
    """By rank."""
    steering = [steering_tables(batch, group) for group in range(pool.layout.groups)]
    tables: dict[int, Tables] = {}
    for chip in pool.chips:
        tables[chip.rank] = own = dict(steering[pool.layout.group(chip.place)])
        if feed:
            own |= value_tables(pool, chip, batch, feed)
        if counts is not None and any(chip.shape.sparse):
            own |= expert_tables(pool, chip, counts)
    return tables


def _choose_chips(layouts: Sequence[Layout], fabric: System) -> tuple[int, ...]:
    """By default a second pool follows the first, in a new tray unless it fits in that one."""
    wiring, runs = Wiring(fabric), [range(0)]
    for layout in layouts:
        first, left = layout.first_chip, -runs[-1].stop % wiring.tray_chips
        if first is None:
            first = runs[-1].stop + left * (layout.chips > left)
        run = range(first, first + layout.chips)
        if run.stop > wiring.chips:
            raise InputError(
                f"The layout needs chips {run.start:,} to {run[-1]:,}, but {fabric.name} has "
                f"chips 0 to {wiring.chips - 1:,}."
            )
        if max(run.start, runs[-1].start) < min(run.stop, runs[-1].stop):
            raise InputError(
                f"--prefill has chips {runs[-1].start} to {runs[-1][-1]}, and --decode "
                f"{run.start} to {run[-1]}. Keep them apart, as with first-chip={runs[-1].stop}."
            )
        runs.append(run)
    return tuple(chip for run in runs for chip in run)
