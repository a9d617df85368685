"""The best deployment for some traffic under a service target."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TypedDict, Unpack

from maiaray.api.common.counts import require_count, require_number
from maiaray.api.common.gains import Compared, compared
from maiaray.api.common.hosting import PodChoice, choose_hosts, retried
from maiaray.api.common.layouts import Arrangement, CodeOptions
from maiaray.api.common.loads import Load, LoadOptions, with_token_ids
from maiaray.api.common.progress import status_line
from maiaray.api.common.repeating import mark_of, serve_flags
from maiaray.api.common.search_space import (
    Hardware,
    budget_chips,
    candidates_for,
    counts_of,
    fleet_of,
)
from maiaray.api.common.services import (
    MOST_BATCH,
    MOST_CHUNK_TOKENS,
    Service,
    ServiceOptions,
    sorted_out,
    targets_of,
)
from maiaray.api.common.session import Faults, Run, Session, digest_of
from maiaray.emulator.fabric.faults import parse_faults
from maiaray.emulator.runtime.ray.tasks import parallel_tasks
from maiaray.emulator.runtime.release import release
from maiaray.emulator.trace.writer import TraceWriter
from maiaray.errors import InputError
from maiaray.models.parallel.layout import Pool
from maiaray.serving.costs.disk_cache import DiskCache
from maiaray.serving.engine.engine import LATEST_FAULT_PS, Conditions
from maiaray.serving.metrics.latencies import Targets
from maiaray.serving.planning.bounds import Demand
from maiaray.serving.planning.search import Point, Search
from maiaray.serving.planning.traffic import Traffic
from maiaray.serving.planning.trials import Trial, Trials, rate_of
from maiaray.serving.workload.requests import LogSummary, Requests
from maiaray.systems import Overrides, System, load_system
from maiaray.systems.wiring import Wiring


class FormatOptions(TypedDict, total=False):
    weights: str | None
    activations: str | None
    kv: str | None
    page_tokens: int


class PlanOptions(FormatOptions, CodeOptions, LoadOptions, ServiceOptions, total=False):
    pass


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A deployment at a rate."""

    deployment: str
    chips: int
    rate: float
    ttft_s: float
    tpot_s: float
    """Both at the plan's percentile."""
    tokens_per_s_per_chip: float
    tokens_per_s_per_user: float | None
    tokens_per_s_per_watt: float
    per_million_tokens: dict[str, float | None]
    unserved: int
    rejected: int
    serve_args: tuple[str, ...]
    """All that follows `maiaray serve`."""


@dataclass(frozen=True, kw_only=True)
class Plan(Run, Compared):
    best: Choice | None
    frontier: tuple[Choice, ...]
    nearest: Choice | None
    """Only if nothing holds the targets."""
    rate_counts: str
    """`requests`, or `sessions` if some requests follow others."""
    log: LogSummary | None
    caveats: tuple[str, ...]
    chips: int
    candidates: int
    pruned_by_memory: int
    pruned_by_bounds: int
    replays: int
    resumed_tasks: int


@compared
@retried
def plan(
    model: str | os.PathLike[str],
    requests: str | os.PathLike[str] | None = None,
    *,
    chips: int | None = None,
    power: float | str | None = None,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    percentile: float = 90,
    tightenings: int = 4,
    layouts: Pool | Sequence[Pool] = (),
    formats: str | Sequence[str] = (),
    pools: int | str | Sequence[int] = (1, 2),
    max_batch: int | str | Sequence[int] = (64, 256),
    chunk_tokens: int | str | Sequence[int] = (512, 2048),
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    actors: int | str = "auto",
    address: str | None = None,
    pod: PodChoice = None,
    retries: int = 0,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = False,
    **options: Unpack[PlanOptions],
) -> Plan:
    """Find the highest steady rate at which `ttft` and `tpot` hold, within `chips` or `power`."""
    where = choose_hosts(actors, address, pod, retries)
    session = Session("plan", where, out, "ops", seed, faults)
    if unknown := options.keys() - PlanOptions.__optional_keys__:
        raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
    arrangement, load, service = sorted_out(options, Arrangement, Load, Service)
    if ttft is None and tpot is None:
        raise InputError("A plan needs a target: --ttft, --tpot or both, as in --tpot 30ms.")
    targets, prices = targets_of(ttft, tpot), service.prices()
    percentile = require_number("--percentile", percentile, 1, 100)
    tightenings = require_count("--tightenings", tightenings, 0, 20)
    batches = counts_of("--max-batch", max_batch, MOST_BATCH)
    chunks = counts_of("--chunk-tokens", chunk_tokens, MOST_CHUNK_TOKENS)
    rules, config = (
        service.rules(max(batches), max(chunks)),
        arrangement.config(model, service.draft),
    )
    hardware: Hardware = (load_system(system, overrides, profile), (), None)
    fabric, seed = hardware[0], session.seed
    budget = budget_chips(chips, power, fabric, prices)
    # A steady state has no clock, so it is that while the faults last.
    timed = parse_faults(session.faults, Wiring(fabric), LATEST_FAULT_PS)
    lasting = [each.text.partition("@")[0] for each in timed]
    parsed = parse_faults(lasting, Wiring(fabric))
    space = candidates_for(
        config,
        arrangement,
        fabric,
        budget,
        layouts,
        formats,
        counts_of("--pools", pools, 2),
        batches,
        chunks,
    )
    build = partial(fleet_of, config, arrangement, service, hardware, seed)
    build(space[0])
    if requests is None:
        # The count is only the least length of a run, so it may be left out.
        recipe = replace(load, count=1 if load.count is None else load.count).recipe()
        traffic = Traffic(recipe, load.burstiness, seed)
    else:
        log = with_token_ids(load.requests(requests, seed), model, config, False)
        traffic = Traffic(log, load.burstiness, seed)
    demand = Demand.of(traffic.sample, config.max_context, percentile, rules.prefix_cache)
    if not demand.fresh_tokens:
        raise InputError(
            f"Every request is empty, or beyond the model's {config.max_context:,} tokens."
        )
    scheduler, router = service.policies()
    conditions = Conditions(traffic.sample, None, scheduler, router, parsed, seed)
    trials = Trials(
        build,
        conditions,
        traffic,
        demand,
        percentile,
        prices,
        service.folder,
        service.policy_guard(),
    )
    given = {"requests": requests, **options, "ttft": ttft, "tpot": tpot, "system": system}
    given |= {"overrides": overrides, "profile": profile, "faults": session.faults, "seed": seed}
    settings = {"model": model, **given, "chips": budget, "percentile": percentile}
    settings |= {"layouts": layouts, "formats": formats, "pools": pools, "tightenings": tightenings}
    settings |= {"max_batch": batches, "chunk_tokens": chunks}
    subject = (release(), build(space[0]), arrangement, parsed, load.burstiness, percentile, prices)
    lengths = traffic.least_measured(percentile), replace(load, count=None)
    memo = DiskCache(service.folder / "plans", f"{subject} {rules} {lengths} {mark_of(conditions)}")
    with (
        session.record(fabric, range(budget), False, settings),
        status_line(progress) as show,
        parallel_tasks(trials, where) as tasks,
    ):
        search = Search(space, rules, demand, tasks.map, memo, show)
        if not search.pools:
            raise InputError(f"No layout on --chips {budget} will do. {search.misfits[-1]}")
        front = search.frontier(targets, tightenings)
        nearest = None if front else search.nearest(targets)
        best = search.incumbent(targets)
        digest = _record(session.trace, search.tried, targets)
    common = [str(model), *serve_flags(given | {"count": None, "faults": lasting})]
    choice = partial(_choice, common, "--count" if requests is None else "--repeat-to")
    return session.finish(
        Plan,
        time_s=sum(each.trial.time_s for each in search.tried),
        digest=digest,
        best=best and choice(best),
        frontier=tuple(map(choice, front or filter(None, [best]))),
        nearest=None if best or not nearest else choice(nearest),
        rate_counts="sessions" if (traffic.sample.parent >= 0).any() else "requests",
        log=traffic.sample.log,
        caveats=tuple(_caveats(traffic.sample, config.max_context)),
        chips=budget,
        candidates=len(space),
        pruned_by_memory=len(space) - len(search.pools),
        pruned_by_bounds=len(search.pools) - len({each.candidate for each in search.tried}),
        replays=len(search.tried),
        resumed_tasks=search.resumed,
    )


def _caveats(requests: Requests, longest: int) -> Iterator[str]:
    if share := 1 - requests.fit(longest).mean():
        yield (
            f"{100 * share:.3g}% of the requests are empty or beyond the model's context. "
            "They count in the rate, and are rejected."
        )


def _choice(common: Sequence[str], count_flag: str, point: Point) -> Choice:
    flags, rate = point.candidate.flags(), rate_of(point.trial.rung)
    run = count_flag, str(point.trial.arrivals), "--warm-up", str(point.trial.warm_up)
    figures = point.trial._asdict()
    return Choice(
        deployment=" ".join(flags),
        chips=point.candidate.chips,
        rate=rate,
        serve_args=(*common, *flags, *run, "--rate", f"{rate:g}"),
        **{each.name: figures[each.name] for each in fields(Choice) if each.name in figures},
    )


def _record(trace: TraceWriter, tried: Sequence[Point], targets: Targets) -> str:
    """Gives the digest."""
    own = {
        "deployment": [" ".join(each.flags()) for each, _ in tried],
        "chips": [each.chips for each, _ in tried],
        "rate": [rate_of(trial.rung) for _, trial in tried],
        "holds": [trial.holds(targets) for _, trial in tried],
    }
    columns = dict(
        zip(Trial._fields, zip(*(trial for _, trial in tried), strict=True), strict=True)
    )
    trace.write_table("trials", columns | own)
    return digest_of([own, columns["time_s"]])
