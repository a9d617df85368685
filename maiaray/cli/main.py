"""The `maiaray` command: a thin shell over the public functions, which it imports late."""

import gc
import io
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, cast

import typer
from typer import Argument, Option

from maiaray.cli import fabric
from maiaray.cli.options import (
    JsonOption,
    ProfileOption,
    SetOption,
    TpOption,
    emulating,
    named_values,
    token_list,
)
from maiaray.cli.output import show
from maiaray.errors import HostError, MaiarayError, ProgramError

if TYPE_CHECKING:
    from maiaray.api.running import KernelRun


app = typer.Typer(
    help="Emulate Maia accelerators: real values and modelled time from the same instructions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@emulating()
def generate(
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")],
    prompt: Annotated[str | None, Option(help="The text to continue, taken as it is.")] = None,
    max_new_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 16,
    tp: TpOption = 1,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    prompt_tokens: Annotated[
        str | None, Option(metavar="1,2,3", help="The prompt as token ids.")
    ] = None,
    force_tokens: Annotated[
        str, Option(metavar="4,5,6", help="Feed these instead of the model's own choices.")
    ] = "",
    top_logits: Annotated[int, Option(metavar="K", help="Report each step's K best logits.")] = 0,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Generate text greedily, with a real checkpoint in the emulated chips."""
    from maiaray.api import generation
    from maiaray.cli.results import print_generation

    result = generation.generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        tp=tp,
        chat=chat,
        prompt_tokens=None
        if prompt_tokens is None
        else token_list("--prompt-tokens", prompt_tokens),
        force_tokens=token_list("--force-tokens", force_tokens),
        top_logits=top_logits,
        **shared,
    )
    show(result, as_json, result.to_json(), print_generation)


@app.command()
@emulating()
def estimate(
    model: Annotated[str, Argument(help="A preset, a config.json, a folder or a hub name.")],
    phase: Annotated[str, Option(metavar="prefill|decode", help="The step to time.")] = "decode",
    batch: Annotated[int, Option(help="Sequences in the step.")] = 1,
    context: Annotated[
        int | None,
        Option(help="Tokens in each sequence, the step's included; by default at most 1024."),
    ] = None,
    tp: TpOption = 1,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time one step of a model from its config alone."""
    from maiaray.api import estimation
    from maiaray.cli.results import print_estimate

    result = estimation.estimate(
        model,
        phase=cast(Any, phase),
        batch=batch,
        context=context,
        tp=tp,
        **shared,
    )
    show(result, as_json, result.to_json(), print_estimate)


@app.command()
@emulating(actors="none", detail="instructions")
def run(
    file: Annotated[str, Argument(help="A Python file whose build(system) returns a Kernel.")],
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="NAME=VALUE", help="For build() or a parameter. Repeatable."),
    ] = None,
    values: Annotated[bool, Option(help="Compute values as well as time.")] = True,
    checks: Annotated[bool, Option(help="Look for races, unwritten reads and the like.")] = True,
    stop_at_nan: Annotated[bool, Option("--stop-at-nan", help="Stop at the first NaN.")] = False,
    assembly: Annotated[bool, Option("--assembly", help="Print the program instead.")] = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Run a kernel: whether it is right, how fast it is, and why."""
    from maiaray.api import running
    from maiaray.api.kernel_file import build_from_file
    from maiaray.systems import load_system

    given = named_values("--arg", arguments or [])
    if assembly:
        hardware = load_system(shared["system"], shared["overrides"], shared["profile"])
        kernel, _ = build_from_file(Path(file), hardware, given)
        text = kernel.assembly()
        show(text, as_json, {"assembly": text}, sys.stdout.write)
        return
    result = running.run(
        file,
        given,
        values=values,
        checks=checks,
        stop_at_nan=stop_at_nan,
        **shared,
    )
    _show_kernel_run(result, as_json)


@app.command()
@emulating()
def gemm(
    m: Annotated[int, Argument(help="Rows of the result.")],
    n: Annotated[int, Argument(help="Columns of the result.")],
    k: Annotated[int, Argument(help="The summed length.")],
    dtype: Annotated[
        str, Option(metavar="bf16|fp8|fp6|fp4|mxfp4|...", help="The operands' format.")
    ] = "bf16",
    values: Annotated[bool, Option("--values", help="Multiply random numbers, and check.")] = False,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Time (M x K)(K x N) from HBM to HBM, with a BF16 result."""
    from maiaray.api import multiplication

    result = multiplication.gemm(
        m,
        n,
        k,
        dtype=dtype,
        values=values,
        **shared,
    )
    _show_kernel_run(result, as_json)


app.command()(fabric.collective)
app.command()(fabric.traffic)


@app.command("system")
def show_system(
    name: Annotated[str | None, Argument(help="A shipped system or a YAML file.")] = None,
    system: Annotated[str | None, Option(metavar="NAME|FILE", help="The same as NAME.")] = None,
    overrides: SetOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the systems, or show one with the source of each number."""
    from maiaray.api import systems
    from maiaray.cli.systems import print_system, print_systems

    if name or system or overrides or profile:
        info = systems.system(
            name or system or "maia200", overrides=overrides or (), profile=profile
        )
        show(info, as_json, asdict(info), print_system)
    else:
        infos = systems.list_systems()
        show(infos, as_json, {"systems": [asdict(info) for info in infos]}, print_systems)


def _show_kernel_run(result: "KernelRun", as_json: bool) -> None:
    from maiaray.cli.results import print_kernel_run

    show(result, as_json, result.to_json(), print_kernel_run)
    if result.findings:
        raise ProgramError("\n\n".join(map(str, result.findings)))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="maiaray")
    except MaiarayError as error:
        _fail(error)
    except MemoryError:
        _fail(HostError("This machine ran out of memory."))
    except Exception as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        _fail(
            HostError(
                f"maiaray failed unexpectedly at {origin.filename}:{origin.lineno}, with "
                f"{type(error).__name__}: {error}. For the whole stack, call the command's "
                "Python function."
            )
        )


def start() -> None:
    """As a process of its own, which need not free a large pod's millions of objects at its end."""
    gc.disable()
    try:
        main()
    finally:
        gc.freeze()


def _fail(error: MaiarayError) -> NoReturn:
    print(error, file=sys.stderr)
    sys.exit(error.exit_status)
