"""From a plan's flags to its candidates, and from a candidate to its deployment."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from maiaray.api.options.commands import PlanOptions
from maiaray.api.options.conversions import require_quantity
from maiaray.api.options.option import require_count, require_number
from maiaray.api.setup.model import ModelSetup
from maiaray.api.setup.serving import ServingSetup
from maiaray.errors import InputError, quote
from maiaray.models.parallel.layout import Layout, Pool, parse_pool
from maiaray.models.spec.model import ModelSpec
from maiaray.numerics.formats import bf16
from maiaray.serving.engine.deployment import ServingDeployment
from maiaray.serving.metrics.figures import Prices
from maiaray.serving.planning.space import FORMATS, Candidate, candidates, usual_layouts
from maiaray.systems import System
from maiaray.systems.units import POWER, format_bytes
from maiaray.systems.wiring import Wiring


def budget_chips(
    chips: int | None, power: float | str | None, system: System, prices: Prices
) -> int:
    """Power is set aside for each chip's rating and overhead."""
    most = Wiring(system).chips
    if chips is None and power is None:
        raise InputError("A plan needs a budget: --chips, --power or both.")
    if chips is not None:
        most = require_count("--chips", chips, 1, most)
    if power is None:
        return most
    watts = require_quantity("--power", power, POWER) if isinstance(power, str) else power
    each = max((system.power.rated_watts + prices.overhead_watts) * prices.pue, 1)
    return min(int(require_number("In watts, --power", watts, each, 1e12) // each), most)


def counts_of(flag: str, given: int | str | Sequence[int], most: int) -> list[int]:
    words: Any = [given] if isinstance(given, Integral) else given
    if isinstance(given, str):
        words = [
            int(w) if w.isdecimal() and len(w) < 20 else w for w in given.replace(",", " ").split()
        ]
    return sorted({require_count(flag, each, 1, most) for each in words or [given]})


def candidates_for(
    config: ModelSpec,
    setup: ModelSetup,
    chips: int,
    options: PlanOptions,
    batches: Sequence[int],
    chunks: Sequence[int],
) -> list[Candidate]:
    layouts, pools = options["layouts"], counts_of("--pools", options["pools"], 2)
    listed = [layouts] if isinstance(layouts, str | Mapping) else layouts
    chosen = list(dict.fromkeys(_layout(each, config, chips) for each in listed))
    hbm_bytes, lightest = setup.system.hbm.capacity_bytes, list[int]()

    def fits(own: ModelSetup, layout: Layout) -> bool:
        try:
            layout.checked(config, "{}{}")
        except InputError:
            return False
        job = own.changed(tp=layout.tp, pp=layout.pp, ep=layout.ep).job(config)
        lightest.append(max(job.weight_bytes()))
        return lightest[-1] < hbm_bytes

    by_formats = {
        tuple(each.items()): chosen
        or usual_layouts(config, chips, partial(fits, setup.changed(**each)))
        for each in _formats(options["formats"], setup, config)
    }
    if not any(by_formats.values()):
        raise InputError(
            f"The model does not fit on --chips {chips}: its weights take at least "
            f"{format_bytes(min(lightest))} of a chip's {format_bytes(hbm_bytes)}. "
            "Give more --chips, narrower --formats, or a --layout."
        )
    if found := list(candidates(by_formats, chips, pools, batches, chunks)):
        return found
    raise InputError(f"Two pools do not fit on --chips {chips}. Give more --chips, or --pools 1.")


def deployment_of(
    config: ModelSpec, setup: ModelSetup, service: ServingSetup, seed: int, candidate: Candidate
) -> ServingDeployment:
    scheduling = service.scheduler_config(candidate.max_batch, candidate.chunk_tokens)
    return service.deployment(config, setup.changed(**candidate.options()), scheduling, seed)


def _layout(given: Pool, config: ModelSpec, chips: int) -> Layout:
    layout = parse_pool("--layout", given).checked(config, "--layout {}={}")
    if layout != Layout(layout.tp, layout.pp, layout.ep):
        raise InputError("--layout is that of one replica, so it takes only tp, pp and ep.")
    if layout.chips > chips:
        raise InputError(f"--layout {given} takes {layout.chips:,} chips, of {chips:,}.")
    return layout


def _formats(
    given: str | Sequence[str], setup: ModelSetup, config: ModelSpec
) -> list[dict[str, str]]:
    names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    own = setup.options
    fixed = (own["weights"], own["activations"], own["kv"]) != (None,) * 3
    if names and fixed:
        raise InputError("--formats searches what --weights, --activations and --kv fix. Give one.")
    names = names or ["own", *["fp8"] * (not fixed and config.quantisation.weights is bf16)]
    for name in names:
        if str(name).lower() not in FORMATS:
            raise InputError(f"--formats takes {', '.join(FORMATS)}; not {quote(str(name))}.")
    return [FORMATS[name.lower()] for name in names]
