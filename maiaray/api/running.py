"""Runs a user's kernel."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from maiaray.analysis.breakdown import time_by_operation
from maiaray.api.session import Result, Session
from maiaray.lang import Kernel
from maiaray.numerics.formats import Array
from maiaray.runtime.pod import check_arguments
from maiaray.trace.words import Detail


@dataclass(frozen=True, kw_only=True)
class KernelRun(Result):
    outputs: dict[str, Array] = field(metadata={"json": False})
    """Empty without values."""
    time_by_operation_s: dict[str, float]


def run(
    kernel: Kernel,
    arguments: Mapping[str, int] | None = None,
    *,
    values: bool = True,
    actors: int | str = "none",
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "instructions",
    seed: int = 0,
) -> KernelRun:
    """Launch a kernel once, with `arguments` for its parameters."""
    session = Session("run", actors, out, detail, seed)
    program, given = kernel.build(), dict(arguments or {})
    check_arguments(program, given)
    outputs = kernel._outputs if values else []
    settings = {"kernel": program.name, "chips": kernel.chips}
    with session.open(kernel.system, kernel.chips, values, settings) as pod:
        reads = [output.name for output in outputs]
        outcome = pod.launch([program] * kernel.chips, given, [kernel._inputs], reads)
    return session.conclude(
        KernelRun,
        outputs={each.name: each.collect(outcome.contents, kernel.chips) for each in outputs},
        time_by_operation_s=time_by_operation([outcome], kernel.system),
    )
