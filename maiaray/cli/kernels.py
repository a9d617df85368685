"""The commands that run a kernel or a workload file."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import (
    NETWORK_FLAGS,
    RUN_FLAGS,
    UNCERTAINTY_FLAGS,
    ArgumentsOption,
    JsonOption,
    emulating,
    named_values,
)
from maiaray.cli.output import show, show_result


@emulating(RUN_FLAGS, defaults=False)
def run(
    file: Annotated[
        str, Argument(help="A workload in YAML, or Python whose build(system) returns a Kernel.")
    ],
    arguments: ArgumentsOption = None,
    stop_at_nan: Annotated[bool, Option("--stop-at-nan", help="Stop at the first NaN.")] = False,
    assembly: Annotated[bool, Option("--assembly", help="Print the program instead.")] = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Run a workload file; or a kernel, to see whether it is right, how fast it is, and why."""
    from maiaray.api import run
    from maiaray.api.common.kernel_file import build_from_file
    from maiaray.systems import load_system

    given = named_values(arguments)
    if assembly:
        chosen = {key: shared[key] for key in shared.keys() & {"system", "overrides", "profile"}}
        kernel, _ = build_from_file(Path(file), load_system(**chosen), given)
        text = kernel.assembly()
        show(text, as_json, {"assembly": text}, sys.stdout.write)
        return
    if stop_at_nan:
        shared["stop_at_nan"] = True
    show_result(run.run(file, given, **shared), as_json)


@emulating(NETWORK_FLAGS | UNCERTAINTY_FLAGS)
def gemm(
    m: Annotated[int, Argument(help="Rows of the result.")],
    n: Annotated[int, Argument(help="Columns of the result.")],
    k: Annotated[int, Argument(help="The summed length.")],
    dtype: Annotated[
        str, Option(metavar="bf16|fp8|fp6|fp4|mxfp4|...", help="The operands' format.")
    ] = "bf16",
    quantise: Annotated[
        bool, Option("--quantise", help="Store the left operand in BF16, and narrow it on the way.")
    ] = False,
    values: Annotated[bool, Option("--values", help="Multiply random numbers, and check.")] = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time (M x K)(K x N) from HBM to HBM, with a BF16 result."""
    from maiaray.api import gemm

    result = gemm.gemm(m, n, k, dtype=dtype, quantise=quantise, values=values, **shared)
    show_result(result, as_json)
