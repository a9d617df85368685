"""Standard output: a result as JSON or for people."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from maiaray.errors import HostError

T = TypeVar("T")


def show(result: T, as_json: bool, data: dict[str, Any], render: Callable[[T], object]) -> None:
    try:
        if as_json:
            print(json.dumps(data))
        else:
            render(result)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Typer ends quietly when a reader such as `head` has had enough.
    except OSError as error:
        # Otherwise Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise HostError(f"Cannot write to standard output: {error.strerror}.") from error
