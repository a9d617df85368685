"""Hardware that runs every step and every move of KV on the chips, with a checkpoint's values.

Launches go one after another on the pod's own clock. Each tells the engine how long it took.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from maiaray.emulator.fabric.faults import Fault
from maiaray.emulator.runtime.pod import Outcome, Pod
from maiaray.models.layers.step import Chunk, plan_batch
from maiaray.runner.expert_loads import count_choices
from maiaray.runner.input_preparation import Feed, TableLoader
from maiaray.runner.job import Job, step_tables
from maiaray.runner.kv_moves import Move, hand_over, programs_for, swap_blocks
from maiaray.runner.sampled_tokens import answers_of, buffers_to_read
from maiaray.runner.weight_loading import Weights
from maiaray.serving.costs.grid import Cost
from maiaray.serving.costs.step_shape import StepShape
from maiaray.serving.engine.batch_scheduler import BatchScheduler
from maiaray.serving.engine.deployment import Fleet, KvCapacity
from maiaray.serving.engine.executor import DpRank
from maiaray.serving.engine.kv_cache import Lease
from maiaray.serving.engine.replica import Stepper
from maiaray.serving.engine.request import Request
from maiaray.serving.engine.scheduler_config import Role
from maiaray.serving.engine.transfer_flows import TransferCost
from maiaray.serving.executors.interpolated import InterpolatedExecutor
from maiaray.serving.workload.requests import Integers


class EmulatedExecutor:
    def __init__(
        self,
        fleet: Fleet,
        rooms: Mapping[Role, KvCapacity],
        timing: InterpolatedExecutor,
        lengths: Integers,
    ) -> None:
        """`timing` says what is reachable, and which links a transfer shares.

        `lengths` are those of the requests that may come, in and out.
        """
        self.job: Job = fleet.model.job()
        config, self._seed = fleet.model.config, fleet.model.seed
        self._timing = timing
        self.now_ns: Callable[[], int] = lambda: 0
        """The engine's clock, once there is an engine."""
        totals = lengths.clip(1, config.max_context)
        self._host_blocks = []
        for pool, role in zip(self.job.pools, fleet.roles, strict=True):
            room = rooms[role]
            # Blocks are taken from the lowest, so no others are ever touched.
            used = int((totals // room.block_tokens + 2).sum())
            pool.reserve_blocks(min(room.blocks, used), int(totals.max()))
            self._host_blocks.append(min(room.host_blocks, used))

    def load(self, pod: Pod, checkpoint: Weights) -> None:
        self._pod = pod
        pod.launch(programs_for(self.job, "load", {}), {}, [self.job.weights(checkpoint)])

    def set_faults(self, faults: Sequence[Fault]) -> None:
        self._timing.set_faults(faults)

    def reaches(self, source: int, target: int) -> bool:
        return self._timing.reaches(source, target)

    def stepper(self, replica: int, groups: Sequence[BatchScheduler]) -> Stepper | None:
        return partial(self._step, replica, groups) if self._timing.is_up(replica) else None

    def swap(self, rank: DpRank, here: list[int], there: list[int], outward: bool) -> Cost:
        pool, pairs = self.job.pools[rank.replica], list(zip(here, there, strict=True))
        host_blocks = self._host_blocks[rank.replica]
        return self._launch(swap_blocks(self.job, pool, rank.member, pairs, outward, host_blocks))[
            0
        ]

    def transfer(
        self, source: DpRank, target: DpRank, request: Request, lease: Lease
    ) -> TransferCost:
        here, there = (
            self._place(source, request, request.lease),
            self._place(target, request, lease),
        )
        pools, before = self.job.pools, self._pod.network_bytes
        move = hand_over(
            self.job,
            pools[source.replica],
            pools[target.replica],
            {here: request.computed},
            True,
            {here: there},
        )
        (time_ns, energy_j), _ = self._launch(move)
        self._record("KV transfer", source.replica, self.now_ns(), [(request, 0, request.computed)])
        usual = self._timing.transfer_cost(source, target, request.computed)
        sent_bytes = self._pod.network_bytes - before
        return TransferCost(
            time_ns, energy_j, sent_bytes, usual.ns_per_byte, min(usual.latency_ns, time_ns)
        )

    def _step(self, replica: int, groups: Sequence[BatchScheduler], works: list[StepShape]) -> Cost:
        job, pool = self.job, self.job.pools[replica]
        chunks, requests, carried = [], {}, []
        for member, (group, work) in enumerate(zip(groups, works, strict=True)):
            for place, request in enumerate(group.stepping):
                sequence = self._place(DpRank(replica, member), request, request.lease)
                span = work.starts[place], work.stops[place]
                chunks.append(Chunk(sequence, *span, bool(work.answered[place])))
                requests[sequence] = request
                carried.append((request, *span))
                # A step that a fault cut short may have left a token.
                del request.tokens[request.made_tokens :]
        batch = plan_batch(job.config, pool.layout, chunks, job.options.micro_batches)
        feed = Feed(
            {n: each.prompt + each.tokens for n, each in requests.items()},
            {n: (each.input_tokens, each.output_tokens) for n, each in requests.items()},
            self._seed,
        )
        counts = count_choices(job.config.experts, batch, None) if job.config.experts else None
        tables = TableLoader(step_tables(pool, batch, counts, feed))
        move = Move(programs_for(job, "step", {pool: batch.step}), tables)
        cost, outcome = self._launch(move, buffers_to_read(False))
        start_ns = max(self.now_ns(), *(group.cache.clear_ns for group in groups))
        self._record("step", replica, start_ns, carried)
        for chunk, token, _ in answers_of(pool, batch, outcome, False):
            requests[chunk.sequence].tokens.append(token)
        return cost

    def _record(
        self, kind: str, replica: int, time_ns: int, spans: Sequence[tuple[Request, int, int]]
    ) -> None:
        """Which requests the last launch carried, each with its first and stopping position."""
        numbers, starts, stops = np.array([(each.number, *span) for each, *span in spans]).T
        own = {"request": numbers, "position": starts, "tokens": stops - starts}
        common = {"kind": kind, "replica": replica, "time_ns": time_ns}
        self._pod.record("carried", own | {n: np.full(len(spans), v) for n, v in common.items()})

    def _place(self, rank: DpRank, request: Request, lease: Lease) -> int:
        """Gives the sequence's number, which also names its attention group."""
        pool = self.job.pools[rank.replica]
        sequence = request.number * pool.layout.groups + rank.member
        pool.tables_of(sequence).assign(sequence, lease.blocks())
        return sequence

    def _launch(self, move: Move, reads: Sequence[str] = ()) -> tuple[Cost, Outcome]:
        before_j = self._pod.dynamic_energy_j
        outcome = self._pod.launch(move.programs, {}, [move.loader], reads)
        time_ns = (outcome.end_ps - outcome.start_ps) / 1000
        return (time_ns, self._pod.dynamic_energy_j - before_j), outcome
