"""The commands that exercise the network."""

from typing import Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import (
    NETWORK_FLAGS,
    UNCERTAINTY_FLAGS,
    JsonOption,
    emulating,
)
from maiaray.cli.output import show_result
from maiaray.errors import InputError

ChipsOption = Annotated[str, Option(metavar="N|0-3,48", help="How many chips, or which.")]
ValuesOption = Annotated[bool, Option("--values", help="Move random data, and check it.")]


@emulating(NETWORK_FLAGS | UNCERTAINTY_FLAGS)
def collective(
    operation: Annotated[
        str,
        Argument(
            help="all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, send-receive or "
            "barrier."
        ),
    ],
    chips: ChipsOption,
    size: Annotated[
        str | None, Option(metavar="S|S:S", help="As in nccl-tests; 1KiB:1GiB sweeps.")
    ] = None,
    algorithm: Annotated[
        str,
        Option(
            metavar="NAME|FILE",
            help="auto, direct, ring, multi-ring, halving-doubling, hierarchical, stepped-rings, "
            "staged-rings or a Python file.",
        ),
    ] = "auto",
    dtype: Annotated[
        str, Option(metavar="fp32|bf16|fp16|int32|int8", help="The elements.")
    ] = "fp32",
    root: Annotated[int, Option(help="The rank that broadcasts.")] = 0,
    factor: Annotated[int, Option(help="From one size of a sweep to the next.")] = 2,
    values: ValuesOption = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time a collective, at one size or a sweep of them."""
    from maiaray.api import collective

    if size is None and operation != "barrier":
        raise InputError("Give --size, such as 64MiB or 1KiB:1GiB.")
    result = collective.collective(
        operation,
        chips=chips,
        size=0 if size is None else size,
        algorithm=algorithm,
        dtype=dtype,
        root=root,
        factor=factor,
        values=values,
        **shared,
    )
    show_result(result, as_json)


@emulating(NETWORK_FLAGS)
def traffic(
    pattern: Annotated[str, Argument(help="flow, permutation or incast.")],
    chips: ChipsOption,
    size: Annotated[str, Option(metavar="S", help="Of each send.")],
    values: ValuesOption = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time raw sends: the first chip to the last, each to one other, or all to the first."""
    from maiaray.api import traffic

    result = traffic.traffic(pattern, chips=chips, size=size, values=values, **shared)
    show_result(result, as_json)


@emulating(NETWORK_FLAGS)
def replay(
    workload: Annotated[
        str, Argument(help="A Chakra trace (NAME.0.et), an htsim matrix or a CSV of flows.")
    ],
    chips: Annotated[
        str | None, Option(metavar="0-3,48", help="Each rank's chip; by default its own number.")
    ] = None,
    compute: Annotated[
        str, Option(metavar="emulated|recorded", help="Where compute nodes' times come from.")
    ] = "emulated",
    algorithm: Annotated[str, Option(metavar="NAME", help="For the collectives.")] = "auto",
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Replay another tool's workload: ASTRA-sim's, htsim's, or a table of flows."""
    from maiaray.api import replay

    own: dict[str, Any] = {"chips": chips, "compute": compute, "algorithm": algorithm}
    show_result(replay.replay(workload, **own, **shared), as_json)
