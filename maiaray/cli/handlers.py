"""What each command does with its flags. Most only call the function of their name."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import maiaray
from maiaray.cli.flags import Handler
from maiaray.cli.output import show, show_result
from maiaray.cli.printing.brief import print_pods
from maiaray.errors import InputError


def handler_of(name: str) -> Handler:
    return _SPECIAL.get(name, partial(_call, name))


def _call(name: str, given: dict[str, Any], as_json: bool) -> None:
    show_result(getattr(maiaray, name)(**given), as_json)


def _run(given: dict[str, Any], as_json: bool) -> None:
    if not given.pop("assembly", False):
        _call("run", given, as_json)
        return
    from maiaray.api.files.kernel import build_from_file

    chosen = {key: given[key] for key in given.keys() & {"system", "overrides", "profile"}}
    system = maiaray.load_system(**chosen)
    text = build_from_file(Path(given["kernel"]), system, given.get("arguments", {}))[0].assembly()
    show(text, as_json, {"assembly": text}, sys.stdout.write)


def _collective(given: dict[str, Any], as_json: bool) -> None:
    if "size" not in given and given["operation"] != "barrier":
        raise InputError("Give --size, such as 64MiB or 1KiB:1GiB.")
    _call("collective", given, as_json)


def _validate(given: dict[str, Any], as_json: bool) -> None:
    given["measurements"] = [*given.get("measurements", ()), *given.pop("files", ())]
    _call("validate", given, as_json)


def _system(given: dict[str, Any], as_json: bool) -> None:
    from maiaray.cli.printing.systems import print_systems

    given = {"name": given.pop("system", None)} | given
    if given := {key: each for key, each in given.items() if each}:
        _call("system", given, as_json)
    else:
        infos = maiaray.list_systems()
        show(infos, as_json, {"systems": [info.to_json() for info in infos]}, print_systems)


def _pod_up(given: dict[str, Any], as_json: bool) -> None:
    status = maiaray.pod_up(**given)
    show([status], as_json, status.to_json(), print_pods)


def _pod_status(given: dict[str, Any], as_json: bool) -> None:
    pods = maiaray.pod_status(**given)
    show(pods, as_json, {"pods": [each.to_json() for each in pods]}, print_pods)


def _pod_down(given: dict[str, Any], as_json: bool) -> None:
    maiaray.pod_down(**given)
    name = given.get("name", "default")
    show(f"The pod {name} is down.", as_json, {"name": name}, print)


_SPECIAL: dict[str, Handler] = {
    "run": _run,
    "collective": _collective,
    "validate": _validate,
    "system": _system,
    "pod up": _pod_up,
    "pod status": _pod_status,
    "pod down": _pod_down,
}
