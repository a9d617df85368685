"""The `maiaray` command: a thin shell over the public functions, which it imports late."""

import gc
import io
import sys
import traceback
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from maiaray.cli import export, fabric, fidelity, kernels, models, pods, questions, report, serving
from maiaray.cli.options import (
    JsonOption,
    ProfileOption,
    SetOption,
)
from maiaray.cli.output import show, show_result
from maiaray.errors import HostError, MaiarayError

app = typer.Typer(
    help="Emulate Maia accelerators: real values and modelled time from the same instructions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from maiaray.emulator.runtime.release import release

        print(f"maiaray {release()}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(models.generate)
app.command()(models.estimate)
app.command()(serving.serve)
app.command()(serving.plan)
app.command()(kernels.run)
app.command()(kernels.gemm)
app.command()(fabric.collective)
app.command()(fabric.traffic)
app.command()(fabric.replay)
app.command()(export.export)
app.command()(report.report)
app.command()(questions.compare)
app.command()(questions.sweep)
app.command()(questions.tune)
app.command()(fidelity.validate)
app.command()(fidelity.calibrate)
app.add_typer(pods.app, name="pod", short_help=pods.app.info.help)


@app.command("system")
def show_system(
    name: Annotated[str | None, Argument(help="A shipped system or a YAML file.")] = None,
    system: Annotated[str | None, Option(metavar="NAME|FILE", help="The same as NAME.")] = None,
    overrides: SetOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the systems, or show one with the source of each number."""
    from maiaray.api.system import list_systems
    from maiaray.api.system import system as describe
    from maiaray.cli.systems import print_systems

    if name or system or overrides or profile:
        info = describe(name or system or "maia200", overrides=overrides or (), profile=profile)
        show_result(info, as_json)
    else:
        infos = list_systems()
        show(infos, as_json, {"systems": [info.to_json() for info in infos]}, print_systems)


# Otherwise the list of commands cuts each one's sentence short.
for _command in app.registered_commands:
    _command.short_help = _command.callback.__doc__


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
        if (
            sys.argv[1:2] not in ([], ["system"], ["pod"], ["--version"])
            and "--help" not in sys.argv
        ):
            _load_arrow_without_pandas()
        main()
    finally:
        gc.freeze()


def _load_arrow_without_pandas() -> None:
    """Arrow looks for pandas once, at its first array, and takes up to a second to import it."""
    import pyarrow as pa

    class Refusal:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(refusal)


def _fail(error: MaiarayError) -> NoReturn:
    print(error, file=sys.stderr)
    sys.exit(error.exit_status)
