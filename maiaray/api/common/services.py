"""What `serve` and `plan` share about a service: its engine's options, policies and prices."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from maiaray.api.common.counts import require_count, require_number, require_time_ps
from maiaray.api.common.layouts import Arrangement
from maiaray.api.common.user_files import (
    class_from_file,
    running_code_from,
    running_users_code,
)
from maiaray.errors import InputError, quote
from maiaray.inputs.user_code import find_file
from maiaray.inputs.user_errors import require_change
from maiaray.models.loading.source import load_config
from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec
from maiaray.runner.expert_routing import choose_routing
from maiaray.serving.costs.disk_cache import default_folder
from maiaray.serving.engine.deployment import Fleet
from maiaray.serving.engine.policies import ROUTERS, SCHEDULERS, Router, Scheduler
from maiaray.serving.engine.scheduler_config import SchedulerConfig
from maiaray.serving.metrics.figures import Prices
from maiaray.serving.metrics.latencies import Targets
from maiaray.systems import Overrides, System
from maiaray.systems.units import PS_PER_S

T = TypeVar("T")

MOST_BATCH, MOST_CHUNK_TOKENS = 1 << 12, 1 << 17
_MOST_GUESSES, _MOST_PRICE = 16, 1e15


class ServiceOptions(TypedDict, total=False):
    """docs/guides/serving.md explains each."""

    kv_tokens: int | None
    prefix_cache: bool
    spill: bool
    speculate: int
    acceptance: float | None
    draft: str | os.PathLike[str] | None
    scheduler: str | os.PathLike[str] | Scheduler
    router: str | os.PathLike[str] | Router
    routing: str | os.PathLike[str]
    cache: str | os.PathLike[str] | None
    chip_price: float | None
    lifetime_years: float
    power_price: float | None
    grid_co2e: float | None
    overhead_watts: float
    pue: float


@dataclass(frozen=True)
class Service:
    kv_tokens: int | None = None
    prefix_cache: bool = True
    spill: bool = True
    speculate: int = 0
    acceptance: float | None = None
    draft: str | os.PathLike[str] | None = None
    scheduler: str | os.PathLike[str] | Scheduler = "arrival"
    router: str | os.PathLike[str] | Router = "cache"
    routing: str | os.PathLike[str] = "uniform"
    cache: str | os.PathLike[str] | None = None
    chip_price: float | None = None
    lifetime_years: float = 5
    power_price: float | None = None
    grid_co2e: float | None = None
    overhead_watts: float = 0
    pue: float = 1

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.cache or default_folder())).absolute()  # noqa: PTH111

    def rules(self, max_batch: int, chunk_tokens: int) -> SchedulerConfig:
        speculate = require_count("--speculate", self.speculate, 0, _MOST_GUESSES)
        if speculate and self.acceptance is None:
            raise InputError("--speculate needs --acceptance, the chance that a guess is right.")
        if not speculate and (self.acceptance is not None or self.draft is not None):
            raise InputError("--acceptance and --draft need --speculate, the guesses in a step.")
        kv_tokens = self.kv_tokens
        return SchedulerConfig(
            require_count("--max-batch", max_batch, 1, MOST_BATCH),
            require_count("--chunk-tokens", chunk_tokens, 1, MOST_CHUNK_TOKENS),
            bool(self.prefix_cache),
            bool(self.spill),
            speculate,
            require_number("--acceptance", self.acceptance or 0, 0, 1),
            None if kv_tokens is None else require_count("--kv-tokens", kv_tokens, 1, 1 << 50),
        )

    def fleet(
        self,
        config: ModelSpec,
        arrangement: Arrangement,
        rules: SchedulerConfig,
        hardware: tuple[str | os.PathLike[str] | System, Overrides, str | None],
        seed: int,
    ) -> Fleet:
        """`hardware` is the system, its overrides and its profile."""
        if arrangement.pin:
            raise InputError("Serving does not take --pin: its costs need all layers to be alike.")
        job, fabric = arrangement.job(config, *hardware)
        routing = str(self.routing)
        if config.experts:
            choose_routing(self.routing, config.experts, seed)
            routing = os.path.abspath(routing) if os.path.isdir(routing) else routing  # noqa: PTH100, PTH112
        elif routing != "uniform":
            raise InputError("--routing chooses among experts, and this model has none.")
        draft = None
        if self.draft is not None:
            draft = load_config(self.draft, arrangement.family_file)
            draft = replace(draft, max_context=config.max_context)
            for pool in job.pools:
                Layout(pool.layout.tp).checked(draft, "For the draft model, {} {}")
        return Fleet.of(job, fabric, rules, routing, seed, draft)

    def prices(self) -> Prices:
        least = {"lifetime_years": 0.001, "pue": 1}
        given = {each.name: getattr(self, each.name) for each in fields(Prices)}
        for name, value in given.items():
            if value is not None or getattr(Prices, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                given[name] = require_number(flag, value, least.get(name, 0), _MOST_PRICE)
        return Prices(**given)

    def policies(self) -> tuple[Scheduler, Router]:
        return (
            _policy("--scheduler", self.scheduler, SCHEDULERS, Scheduler),
            _policy("--router", self.router, ROUTERS, Router),
        )

    def policy_guard(self) -> Callable[[], AbstractContextManager[None]]:
        """Within it, on any machine, an error in a user's file is shown with its line."""
        files = filter(_is_file, (self.scheduler, self.router))
        return partial(_running, [find_file(Path(str(each))).absolute() for each in files])


def targets_of(ttft: float | str | None, tpot: float | str | None) -> Targets:
    return Targets(
        *(
            inf if given is None else require_time_ps(flag, given, 1) / PS_PER_S
            for flag, given in (("--ttft", ttft), ("--tpot", tpot))
        )
    )


def sorted_out(options: Mapping[str, Any], *kinds: type[Any]) -> list[Any]:
    """One of each dataclass, from the options that are its fields."""
    names = [{each.name for each in fields(kind)} for kind in kinds]
    if unknown := options.keys() - set().union(*names):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return [
        kind(**{name: options[name] for name in own & options.keys()})
        for kind, own in zip(kinds, names, strict=True)
    ]


@contextmanager
def _running(paths: Sequence[Path]) -> Iterator[None]:
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(running_code_from(path))
        yield


def _is_file(choice: object) -> bool:
    return isinstance(choice, str | os.PathLike) and str(choice).endswith(".py")


def _policy(flag: str, choice: object, shipped: Mapping[str, type[T]], base: type[T]) -> T:
    if _is_file(choice):
        with running_users_code(Path(str(choice))):
            choice = class_from_file(Path(str(choice)), base)()
    if isinstance(choice, type) and issubclass(choice, base):
        choice = choice()
    if isinstance(choice, base):
        require_change(type(choice), base)
        return choice
    if str(choice).lower() not in shipped:
        raise InputError(
            f"{flag} takes {', '.join(shipped)}, or a Python file with a subclass of "
            f"maiaray.{base.__name__}, or from Python an instance; not {quote(str(choice))}."
        )
    return shipped[str(choice).lower()]()
