"""A deployment: its replicas, their chips, and how much KV each has room for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from maiaray.errors import InputError
from maiaray.models.spec.model import ModelSpec
from maiaray.runner.expert_routing import mark_of_routing
from maiaray.runner.job import Job
from maiaray.serving.costs.cost_key import CostKey, Part
from maiaray.serving.costs.profiler import Profiler
from maiaray.serving.engine.scheduler_config import Role, SchedulerConfig
from maiaray.systems import System
from maiaray.systems.units import format_bytes
from maiaray.systems.wiring import Wiring


class KvCapacity(NamedTuple):
    """Of one attention group."""

    block_tokens: int
    block_bytes: int
    """On all of its chips together."""
    blocks: int
    host_blocks: int
    formats: Mapping[str, str] = {}

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_tokens


@dataclass(frozen=True)
class Fleet:
    model: CostKey
    """Its parts are the replicas, those that prefill first."""
    roles: tuple[Role, ...]
    rules: SchedulerConfig
    draft: ModelSpec | None = None

    @classmethod
    def of(
        cls,
        job: Job,
        fabric: System,
        rules: SchedulerConfig,
        routing: str,
        seed: int,
        draft: ModelSpec | None,
    ) -> "Fleet":
        parts, roles = [], []
        names: Sequence[Role] = ("both",) if len(job.pools) == 1 else ("prefill", "decode")
        for pool, role in zip(job.pools, names, strict=True):
            one, first = (
                replace(pool.layout, replicas=1, system=None, profile=None),
                job.chips[pool.plan.first_rank],
            )
            for number in range(pool.layout.replicas):
                parts.append(Part(one, pool.system).at(first + number * one.chips))
                roles.append(role)
        site = CostKey(
            job.config,
            job.options,
            fabric,
            tuple(parts),
            (),
            routing,
            seed,
            mark_of_routing(routing),
        )
        return cls(site, tuple(roles), rules, draft)

    @cached_property
    def chips(self) -> tuple[int, ...]:
        return tuple(chip for part in self.model.parts for chip in part.chips)

    @property
    def kinds(self) -> list[System]:
        return [part.system for part in self.model.parts for _ in part.chips]

    @property
    def racks(self) -> float:
        """That the chips would fill."""
        return sum(len(part.chips) / Wiring(part.system).rack_chips for part in self.model.parts)

    def draft_site(self, site: CostKey) -> CostKey:
        """The draft model is sharded like attention, over a replica's first chips."""
        assert self.draft is not None
        part = site.parts[0]
        options = replace(site.options, quantisation=self.draft.quantisation, micro_batches=None)
        own = replace(site, config=self.draft, options=options, routing="uniform")
        return own.narrowed(
            [part.at(part.chips[0], pp=1, ep=1, weights=None, activations=None)], site.faults
        )

    def room(self, role: Role, probes_of: Callable[[CostKey], Profiler]) -> KvCapacity:
        """Raises InputError if the model does not fit."""
        part, rules = self.model.parts[self.roles.index(role)], self.rules
        sites = [self.model.narrowed([part], ())]
        sites += [self.draft_site(sites[0])] if self.draft else []
        answers = rules.max_batch if role == "prefill" else rules.most_answers
        rows = answers if role == "decode" else max(rules.chunk_tokens, answers)
        fixed, block = [0] * len(part.chips), [0] * len(part.chips)
        for probes in map(probes_of, sites):
            pool = probes.deployment
            used = zip(pool.chips, probes.fixed_bytes(rows, answers), strict=True)
            for number, (chip, size_bytes) in enumerate(used):
                fixed[number] += size_bytes
                block[number] += pool.plan.kv_bytes(chip.shape)
        hbm_bytes = part.system.hbm.capacity_bytes
        blocks = min((hbm_bytes - own) // each for own, each in zip(fixed, block, strict=True))
        if blocks < 1:
            wider = "--tp, --pp or --ep" if self.model.config.experts else "--tp or --pp"
            raise InputError(
                f"The model does not fit: its weights and the working space for a step of {rows:,} "
                f"tokens take {format_bytes(max(fixed))} of a chip's {format_bytes(hbm_bytes)}, "
                f"which leaves nothing for KV. Try a higher {wider}, narrower --weights, fewer "
                "--chunk-tokens, or --set hbm.capacity."
            )
        size = pool.plan.paging.block_tokens
        if rules.kv_tokens is not None:
            blocks = min(blocks, max(rules.kv_tokens // size, 1))
        spills = rules.spill and rules.prefix_cache and role != "decode"
        host_blocks = part.system.host.capacity_bytes // max(block) if spills else 0
        formats = probes_of(sites[0]).deployment.plan.quantisation.names()
        return KvCapacity(size, sum(block) // part.layout.members, blocks, host_blocks, formats)
