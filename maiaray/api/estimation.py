"""One step of a model, timed without values."""

import os
from dataclasses import dataclass
from typing import Literal

from maiaray.analysis.breakdown import time_by_operation
from maiaray.api.session import Faults, Result, Session, require_count
from maiaray.errors import InputError
from maiaray.models.decoder import POSITION, Step
from maiaray.models.deployment import Deployment
from maiaray.models.source import load_config
from maiaray.sim.clock import PS_PER_S
from maiaray.systems import Overrides, System, load_system
from maiaray.trace.words import Detail

_MOST_SEQUENCES = 1 << 16
_USUAL_CONTEXT = 1024


@dataclass(frozen=True, kw_only=True)
class Estimate(Result):
    tokens_per_s: float
    parameters: int
    weight_bytes: int
    kv_bytes: int
    hbm_read_bytes: int
    time_by_operation_s: dict[str, float]


def estimate(
    model: str | os.PathLike[str],
    *,
    phase: Literal["prefill", "decode"] = "decode",
    batch: int = 1,
    context: int | None = None,
    tp: int = 1,
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    actors: int | str = "auto",
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "ops",
    seed: int = 0,
    progress: bool = False,
) -> Estimate:
    """Time a prefill of `context` tokens, or the decode of the last of `context` tokens.

    By default that is 1,024, or the model's whole context if it is shorter.
    """
    session = Session("estimate", actors, out, detail, seed, faults, progress)
    hardware = load_system(system, overrides, profile)
    if phase not in ("prefill", "decode"):
        raise InputError(f"--phase takes prefill or decode, not {phase!r}.")
    batch = require_count("--batch", batch, 1, _MOST_SEQUENCES)
    config = load_config(model)
    if context is None:
        context = min(_USUAL_CONTEXT, config.max_context)
    context = require_count("For this model, --context", context, 1, config.max_context)
    deployment = Deployment(config, hardware, tp)
    tp = deployment.tp
    step = Step(batch, context if phase == "prefill" else 1, context)
    programs = deployment.programs(phase, step)
    settings = {"model": str(model), "phase": phase, "batch": batch, "context": context, "tp": tp}
    with session.open(hardware, tp, False, settings) as pod:
        outcome = pod.launch(programs, {POSITION: context - step.tokens})
    return session.conclude(
        Estimate,
        tokens_per_s=batch * step.tokens * PS_PER_S / outcome.end_ps,
        parameters=config.parameters,
        weight_bytes=deployment.weight_bytes(),
        kv_bytes=deployment.kv_bytes(step),
        hbm_read_bytes=int(outcome.operations["hbm_read_bytes"].sum()),
        time_by_operation_s=time_by_operation([outcome], hardware),
    )
