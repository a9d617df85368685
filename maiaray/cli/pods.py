"""`maiaray pod`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from maiaray.cli.options import AddressOption, JsonOption
from maiaray.cli.output import show

if TYPE_CHECKING:
    from maiaray.api.pod import PodStatus

app = Typer(
    help="Keep actors and their weights between commands, which name them with --pod.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

NameArgument = Annotated[str, Argument(help="The pod's name.")]


@app.command()
def up(
    name: NameArgument = "default",
    actors: Annotated[int, Option(help="The most that a run on it can use.")] = 4,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a pod, and leave it running."""
    from maiaray.api.pod import pod_up

    status = pod_up(name, actors, address=address)
    show([status], as_json, status.to_json(), _print_pods)


@app.command()
def status(
    name: Annotated[str | None, Argument(help="By default all pods.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the living actors, and whether a run is using them."""
    from maiaray.api.pod import pod_status

    pods = pod_status(name, address=address)
    show(pods, as_json, {"pods": [each.to_json() for each in pods]}, _print_pods)


@app.command()
def down(
    name: NameArgument = "default", address: AddressOption = None, as_json: JsonOption = False
) -> None:
    """End a pod, and any run on it."""
    from maiaray.api.pod import pod_down

    pod_down(name, address=address)
    show(f"The pod {name} is down.", as_json, {"name": name}, print)


def _print_pods(pods: "list[PodStatus]") -> None:
    for pod in pods:
        nodes = Counter(actor.node for actor in pod.actors)
        actors = ", ".join(f"{count} on {node}" for node, count in nodes.items()) or "none left"
        print(f"{pod.name}: {'busy' if pod.busy else 'idle'}; actors: {actors}")
    if not pods:
        print("No pod is up.")
