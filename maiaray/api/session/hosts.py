"""Where a command's chips run, and trying again when a host fails."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from maiaray.api.options.conversions import make_reusable
from maiaray.api.options.option import values_of
from maiaray.api.options.registry import P, R, takes_options
from maiaray.api.options.shared import HostOptions
from maiaray.emulator.runtime.backends import Where
from maiaray.emulator.runtime.placement import count_actors
from maiaray.emulator.runtime.ray.actor_pool import LivePod
from maiaray.emulator.runtime.ray.machines import LostError
from maiaray.emulator.trace.folder import set_aside
from maiaray.errors import InputError


def choose_hosts(options: Mapping[str, Any]) -> Where:
    hosts: HostOptions = values_of(HostOptions, options)
    actors, address, pod = hosts["actors"], hosts["address"], hosts["pod"]
    count_actors(actors, 1, False)
    text = str(actors).strip().lower()
    actors = int(text) if text.isdecimal() else text
    if address is not None and not (isinstance(address, str) and address.strip()):
        raise InputError(f"--address takes auto, or HOST:PORT of Ray's head, not {address!r}.")
    if actors == "none" and (address is not None or pod is not None):
        raise InputError("--actors none runs in this process, so it takes no --address or --pod.")
    if isinstance(pod, LivePod):
        if address is not None:
            raise InputError("A pod from maiaray.pod() has its own address.")
        return Where(actors, None, pod._borrow())
    return Where(actors, address and address.strip(), pod if pod is None else str(pod))


def emulating(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Takes a command's options, and starts it again, up to `retries` times, if a host is lost."""
    return lambda function: _retried(takes_options(name)(function))


def _retried(command: Callable[P, R]) -> Callable[P, R]:
    @wraps(command)
    def attempts(*arguments: P.args, **options: P.kwargs) -> R:
        make_reusable(options)
        retries, failures = options.get("retries", 0), 0
        while True:
            try:
                return command(*arguments, **options)
            except LostError as error:
                if failures == retries:
                    raise
                failures += 1
                if options.get("out") is not None and error.run_dir:
                    set_aside(Path(error.run_dir))
                print(f"{error}\nStarting again: retry {failures} of {retries}.", file=sys.stderr)

    return attempts
