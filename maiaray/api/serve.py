"""Requests against a deployment."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

from maiaray.api.common.counts import require_count, require_number
from maiaray.api.common.drawn_weights import drawn_weights
from maiaray.api.common.gains import Compared, compared
from maiaray.api.common.hosting import PodChoice, choose_hosts, retried
from maiaray.api.common.layouts import Arrangement, ModelOptions
from maiaray.api.common.loads import Load, LoadOptions, with_token_ids
from maiaray.api.common.progress import status_line
from maiaray.api.common.services import Service, ServiceOptions, sorted_out, targets_of
from maiaray.api.common.serving_tables import ServingTables
from maiaray.api.common.session import Faults, Run, Session
from maiaray.api.common.uncertainty import uncertain
from maiaray.emulator.fabric.faults import Fault, parse_faults, require_in_job
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.trace.words import Detail
from maiaray.errors import InputError, quote
from maiaray.models.loading.checkpoint import Checkpoint
from maiaray.models.loading.source import fetch_model
from maiaray.serving.costs.cost_cache import CostCache
from maiaray.serving.engine.engine import LATEST_FAULT_PS, Conditions, Engine
from maiaray.serving.executors.emulated import EmulatedExecutor
from maiaray.serving.executors.interpolated import InterpolatedExecutor
from maiaray.serving.metrics.figures import Figures, digest_of, figures_of
from maiaray.serving.metrics.timeline import Sample, run_to_end
from maiaray.serving.workload.requests import MOST_REQUESTS, NS_PER_S, LogSummary, Requests
from maiaray.serving.workload.synthetic import at_rate, own_rate, repeat_log
from maiaray.studies.intervals import Uncertainty
from maiaray.systems import Overrides, System
from maiaray.systems.wiring import Wiring

_LEAST_RATE, _MOST_RATE = 1e-9, 1e12


class ServeOptions(ModelOptions, LoadOptions, ServiceOptions, total=False):
    pass


@dataclass(frozen=True, kw_only=True)
class Serving(Run, Figures, Compared):
    rate: float | None
    """At which requests without a parent came. None for all at once, or a concurrency."""
    log: LogSummary | None
    emulations: int
    """Of shapes whose cost was not in the cache."""
    tokens: tuple[tuple[int, ...], ...] | None
    """With values: each request's answer, in the order of the requests table."""
    timeline: tuple[Sample, ...] = field(metadata={"json": False}, repr=False)
    uncertainty: Uncertainty | None = None


@compared
@uncertain("tpot_s.mean", r"(ttft|tpot)_s\.(mean|p\d+)|time_s|tokens_per_s|energy_j", draws=24)
@retried
def serve(
    model: str | os.PathLike[str],
    requests: str | os.PathLike[str] | None = None,
    *,
    rate: float | None = None,
    rate_scale: float | None = None,
    concurrency: int | None = None,
    repeat_to: int | None = None,
    warm_up: int = 0,
    max_batch: int = 256,
    chunk_tokens: int = 2048,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    values: bool = False,
    random_weights: bool = False,
    uncertainty: bool = False,
    draws: int | None = None,
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    actors: int | str = "auto",
    address: str | None = None,
    pod: PodChoice = None,
    retries: int = 0,
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "ops",
    seed: int = 0,
    progress: bool = False,
    **options: Unpack[ServeOptions],
) -> Serving:
    """Replay the log `requests`, or `count` requests that are made up.

    `ttft` and `tpot` are targets, in seconds or with a unit, that the goodput counts against.
    """
    where = choose_hosts(actors, address, pod, retries)
    if not values and not where.is_unplaced:
        raise InputError("Without --values, serve runs in this process: no --address or --pod.")
    session = Session("serve", where, out, detail, seed, faults)
    arrangement, load, service = sorted_out(options, Arrangement, Load, Service)
    rules, prices = service.rules(max_batch, chunk_tokens), service.prices()
    targets, (scheduler, router) = targets_of(ttft, tpot), service.policies()
    if values and (rules.speculate or service.routing != "uniform"):
        raise InputError(
            "--speculate and --routing draw what --values would compute. Leave one out."
        )
    if values and warm_up:
        raise InputError("--warm-up is for long runs, and does not go with --values.")
    if random_weights and not values:
        raise InputError("--random-weights needs --values. Without, no weights are read at all.")
    config = arrangement.config(model, service.draft)
    fleet = service.fleet(config, arrangement, rules, (system, overrides, profile), seed)
    wiring = Wiring(fleet.model.fabric)
    parsed = parse_faults(session.faults, wiring, LATEST_FAULT_PS)
    require_in_job(parsed, fleet.chips, wiring)
    on_chips = _faults_on_chips(parsed) if values else ()
    is_paced = any(each is not None for each in (rate, rate_scale, concurrency))
    traffic = load.requests(requests, seed, is_paced)
    if repeat_to is not None:
        if requests is None:
            raise InputError("--repeat-to repeats a log. Here, raise --count.")
        traffic = repeat_log(traffic, require_count("--repeat-to", repeat_to, 1, MOST_REQUESTS))
    warm_up = require_count("--warm-up", warm_up, 0, int((traffic.parent < 0).sum()) - 1)
    traffic = _paced(traffic, load, rate, rate_scale, concurrency, warm_up, seed)
    book = CostCache(service.folder)
    timing = InterpolatedExecutor(fleet, book)
    rooms = timing.rooms()
    folder = None
    if values and not random_weights:
        config.generation.require_computable()
        folder = fetch_model(model, progress=progress, family=arrangement.family_file)
        # Only the weights show whether the head is really tied.
        if (stored := arrangement.config(folder, service.draft)) != config:
            config = stored
            fleet = service.fleet(config, arrangement, rules, (system, overrides, profile), seed)
            timing = InterpolatedExecutor(fleet, book)
            rooms = timing.rooms()
    traffic = with_token_ids(traffic, model, config, values)
    conditions = Conditions(traffic, concurrency, scheduler, router, parsed, seed, warm_up)

    pace = {"rate": rate, "rate_scale": rate_scale, "concurrency": concurrency}
    pace |= {"repeat_to": repeat_to, "warm_up": warm_up}
    settings = {"model": model, "requests": requests, **pace, **vars(load), **vars(service)}
    settings |= {"max_batch": max_batch, "chunk_tokens": chunk_tokens, "ttft": ttft, "tpot": tpot}
    settings |= {"random_weights": random_weights}
    settings |= arrangement.settings(arrangement.job(config, system, overrides, profile)[0])
    opening = fleet.model.fabric, fleet.chips, values, settings
    with ExitStack() as stack:
        chips = EmulatedExecutor(fleet, rooms, timing, traffic) if values else None
        if chips:
            checkpoint = (
                Checkpoint.open(folder, config, chips.job.options.narrowing.kv)
                if folder
                else drawn_weights(chips.job, where, seed)
            )
            sizes = chips.job.weight_bytes()
            running = session.open(*opening, kinds=fleet.kinds, chip_bytes=sizes, faults=on_chips)
            chips.load(stack.enter_context(running), checkpoint)
        else:
            stack.enter_context(session.record(*opening, kinds=fleet.kinds))
        tables = ServingTables(session.trace)
        sink = None if detail == "summary" else tables.write_steps
        show = stack.enter_context(status_line(progress))
        with service.policy_guard()():
            engine = Engine(fleet, rooms, chips or timing, conditions, sink)
            if chips:
                chips.now_ns = lambda: engine.calendar.now_ns
            book.on_emulation = report = partial(_report, show, engine, book, tables)
            with tables.kept_on_failure(engine):
                samples = run_to_end(engine, report)
        tables.finish(engine, samples)
    return session.finish(
        Serving,
        time_s=engine.calendar.now_ns / NS_PER_S,
        digest=digest_of(engine),
        **vars(figures_of(engine, samples, targets, prices)),
        rate=None if concurrency else own_rate(traffic, warm_up),
        log=traffic.log,
        emulations=book.emulations,
        tokens=tuple(map(tuple, chips.texts.made)) if chips else None,
        timeline=tuple(samples),
    )


def _paced(
    requests: Requests,
    load: Load,
    rate: float | None,
    scale: float | None,
    concurrency: int | None,
    warm_up: int,
    seed: int,
) -> Requests:
    if sum(each is not None for each in (rate, scale, concurrency)) > 1:
        raise InputError("--rate, --rate-scale and --concurrency each set the pace. Give one.")
    if concurrency is not None:
        require_count("--concurrency", concurrency, 1, MOST_REQUESTS)
    if scale is not None:
        if (own := own_rate(requests, warm_up)) is None:
            raise InputError("--rate-scale needs a log with several arrival times. Give --rate.")
        rate = own * require_number("--rate-scale", scale, _LEAST_RATE, _MOST_RATE)
    elif rate is not None:
        rate = require_number("--rate", rate, _LEAST_RATE, _MOST_RATE)
    elif load.burstiness is not None:
        raise InputError("--burstiness shapes the arrivals at a --rate. Give that too.")
    if rate is not None:
        requests = at_rate(requests, rate, load.burstiness, seed, warm_up)
    if warm_up and not (warm_up >= concurrency if concurrency else own_rate(requests, warm_up)):
        raise InputError(
            "--warm-up leaves requests that come all at once. Give a --rate, or a --concurrency "
            "no larger than the warm-up."
        )
    return requests


def _faults_on_chips(faults: Sequence[Fault]) -> tuple[Fault, ...]:
    """A chip that is down takes its replica out of service, so it is given no launch to fail."""
    others = tuple(each for each in faults if not (each.down and each.chip is not None))
    for each in others:
        if each.start_ps or each.end_ps < NEVER_PS:
            raise InputError(
                f"--fault {quote(each.text)}: with --values, only chip-down takes a time. "
                "The chips run the replicas' steps one after another, on a clock of their own."
            )
    return others


def _report(
    show: Callable[[str], None], engine: Engine, book: CostCache, tables: ServingTables
) -> bool:
    tables.keep_up(engine)
    emulated = f", {book.emulations:,} shapes emulated" * bool(book.emulations)
    show(f"{engine.ledger.ended:,} of {len(engine.ledger.requests):,} requests{emulated}")
    return True
