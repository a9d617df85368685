"""The part of a plan's cache key that stands for its requests and policies."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np

from maiaray.serving.engine.engine import EngineConfig
from maiaray.serving.workload.requests import Requests


def replay_key(requests: Requests, config: EngineConfig) -> str:
    """Equal only for the same requests and policies."""
    digest = hashlib.sha256()
    for piece in _pieces(requests):
        digest.update(piece)
    for policy in (config.scheduler, config.router):
        digest.update(_policy_text(policy).encode())
    return f"{digest.hexdigest()} {config.seed}"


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
