"""What users' kernels and collectives gain: the same command again, without them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any

from maiaray.api.options.conversions import make_reusable
from maiaray.api.options.registry import P, R
from maiaray.emulator.trace.writer import amend_result

_FOLDER = "shipped"


@dataclass(frozen=True, kw_only=True)
class Gain:
    speedup: float | None
    """By the first of the figures."""
    shipped: dict[str, float | None]
    replaced: dict[str, float | None]
    changed: bool
    """False if the two runs have one digest."""
    same_tokens: bool | None
    """None without values."""
    checked: bool
    shipped_run_dir: str


@dataclass(frozen=True, kw_only=True)
class WithGain:
    gain: Gain | None = None
    """Only with replacements."""


def measures_gain(command: Callable[P, R]) -> Callable[P, R]:
    @wraps(command)
    def both(*arguments: P.args, **options: P.kwargs) -> R:
        make_reusable(options)
        result: Any = command(*arguments, **options)
        checked = bool(options.get("checks", True))
        if options.get("replacements"):
            options.pop("uncertainty", None)
            options.pop("draws", None)
            options.update(replacements=(), out=Path(result.run_dir, _FOLDER))
            try:
                gain = _gain(result, command(*arguments, **options), checked)
            except (KeyboardInterrupt, SystemExit) as interrupt:
                if "plan" in vars(interrupt):
                    # The plan that was asked for is the first, not the one without replacements.
                    vars(interrupt)["plan"] = replace(result, interrupted=True)
                raise
            amend_result(result.run_dir, {"gain": asdict(gain)})
            result = replace(result, gain=gain)
        return result  # type: ignore[no-any-return]

    return both


def _gain(result: Any, shipped: Any, checked: bool) -> Gain:
    ours, theirs = _figures(result), _figures(shipped)
    first = next(iter(ours))
    quicker, slower = (ours[first], theirs[first])[:: -1 if first == "rate" else 1]
    return Gain(
        speedup=slower / quicker if slower and quicker else None,
        shipped=theirs,
        replaced=ours,
        changed=result.digest != shipped.digest,
        same_tokens=None if _tokens(result) is None else _tokens(result) == _tokens(shipped),
        checked=checked,
        shipped_run_dir=shipped.run_dir,
    )


def _figures(result: Any) -> dict[str, float | None]:
    match type(result).__name__:
        case "Plan":
            names = ["rate", "ttft_s", "tpot_s", "tokens_per_s_per_chip"]
            return {name: result.best and getattr(result.best, name) for name in names}
        case "Serving":
            spreads = ("latency_s", "ttft_s", "tpot_s")
            means = {f"mean_{name}": (getattr(result, name) or {}).get("mean") for name in spreads}
            return means | {"tokens_per_s": result.tokens_per_s, "energy_j": result.energy_j}
        case "Generation":
            times = {name: getattr(result, name) for name in ("ttft_s", "tpot_s", "energy_j")}
            return {"time_s": result.time_s} | times
    return {name: getattr(result, name) for name in ("time_s", "tokens_per_s", "energy_j")}


def _tokens(result: Any) -> object:
    if hasattr(result, "sequences"):
        return [each.tokens for each in result.sequences]
    return getattr(result, "tokens", None)
