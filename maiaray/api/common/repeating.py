"""What it takes to repeat a plan's replay: as a command, or from the cache."""

import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maiaray.api.common.layouts import Arrangement
from maiaray.api.common.services import Service
from maiaray.api.common.settings import flag_name, listed, plain
from maiaray.serving.engine.engine import Conditions


def serve_flags(given: Mapping[str, Any]) -> list[str]:
    """Those that differ from the defaults of `serve`."""
    usual = {**vars(Arrangement()), **vars(Service()), "system": "maia200", "seed": 0}
    words: list[str] = []
    for name, value in given.items():
        flag = flag_name(name)
        if value is None or value == usual.get(name):
            continue
        if isinstance(value, bool):
            words.append(f"--no-{flag}")
        elif name in ("overrides", "faults", "replacements") and not isinstance(value, Path):
            words += [word for each in listed(value) for word in (f"--{flag}", str(each))]
        else:
            unit = "s" * (name in ("ttft", "tpot", "pause"))
            ends = value if isinstance(value, tuple | list) else [value]
            text = ":".join(end if isinstance(end, str) else f"{plain(end)}{unit}" for end in ends)
            words += [f"--{flag}", text]
    return words


def mark_of(conditions: Conditions) -> str:
    """Equal only for the same requests and policies."""
    digest = hashlib.sha256()
    for piece in _pieces(conditions.requests):
        digest.update(piece)
    for policy in (conditions.scheduler, conditions.router):
        digest.update(_policy_text(policy).encode())
    return f"{digest.hexdigest()} {conditions.seed}"


def _pieces(value: object) -> Iterator[bytes]:
    if is_dataclass(value):
        for each in vars(value).values():
            yield from _pieces(each)
    elif isinstance(value, np.ndarray):
        yield from (f"{value.shape}".encode(), value.tobytes())
    else:
        yield repr(value).encode(errors="replace")


def _policy_text(policy: object) -> str:
    """With all of the files that its methods are in. Without those, it equals nothing."""
    parts: list[object] = [type(policy).__qualname__, vars(policy)]
    for _, method in inspect.getmembers(type(policy), inspect.isfunction):
        try:
            parts.append(Path(method.__code__.co_filename).read_bytes())
        except OSError:
            parts.append(os.urandom(16))
    return repr(parts)
