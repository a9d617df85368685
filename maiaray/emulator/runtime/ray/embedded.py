"""A private Ray that contacts nothing but loopback and leaves nothing behind.

Ray's servers run under `head_process.py` with an environment of their own, and this process
connects to them. So the program's own HOME is never changed, and it makes no difference whether the
program has imported Ray before.
"""

import os
import secrets
import select
import shutil
import site
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from maiaray.emulator.runtime.interrupts import signals_deferred
from maiaray.emulator.runtime.ray import head_process
from maiaray.emulator.runtime.ray.connection import (
    NO_REPORTS,
    cleaned_up,
    connect,
    connected_ray,
    ray_variables,
)
from maiaray.emulator.runtime.ray.scratch import make_scratch_folder
from maiaray.errors import HostError

_START_TIMEOUT_S = 120
_HEAD_LOG = "head.log"
_TOKEN, HIDDEN = "token", "hidden-modules"
_BLAS_THREAD_VARIABLES = (
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@dataclass
class Head:
    pid: int
    folder: Path
    address: str = ""
    stays: bool = False
    """Set this to leave it running after the block."""


_heads: list[Head] = []


@contextmanager
def embedded_ray() -> Iterator[ModuleType]:
    """Yield the `ray` module, connected to a Ray that ends with the block.

    If this process is already connected to a Ray, that one is used and left running.
    """
    if (ray := connected_ray()) is not None:
        yield ray
        return
    with cleaned_up() as stack:
        yield _start(stack)


def embedded_head() -> Head | None:
    """The head of the embedded Ray to which this process is connected."""
    return _heads[-1] if _heads else None


def private_variables(folder: Path) -> dict[str, str]:
    return NO_REPORTS | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / _TOKEN),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(folder),
    }


def _start(stack: ExitStack) -> ModuleType:
    try:
        with signals_deferred():
            head = Head(0, make_scratch_folder())
            stack.callback(lambda: None if head.stays else shutil.rmtree(head.folder, True))
            (head.folder / _TOKEN).write_text(secrets.token_hex(32))
            # Without this file in its HOME, Ray asks cloud metadata addresses who hosts it.
            (head.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
            # Ray would load Arrow into every worker, at 25 MB each. Only the driver uses it.
            (head.folder / HIDDEN).mkdir()
            (head.folder / HIDDEN / "pyarrow.py").write_text("raise ModuleNotFoundError\n")
            stack.enter_context(ray_variables(private_variables(head.folder)))
            process = stack.enter_context(_supervisor(head))
            import ray  # While the head starts.

        head.address = _await_address(process, head.folder)
        with signals_deferred():
            connect(stack, head.address)
            _heads.append(head)
            stack.callback(_heads.pop)
    except HostError:
        raise
    except Exception as error:
        raise HostError(f"Ray did not start: {error}") from error
    return ray


def _head_environment(folder: Path) -> dict[str, str]:
    return {
        # Caches and packages under the real home must still be found.
        "XDG_CACHE_HOME": os.path.expanduser("~/.cache"),  # noqa: PTH111 (Path raises if homeless)
        "PYTHONUSERBASE": site.getuserbase(),
        **os.environ,
        **dict.fromkeys(_BLAS_THREAD_VARIABLES, "1"),
        "HOME": str(folder),
        # Workers import what this process would.
        "PYTHONPATH": os.pathsep.join(
            str(Path(entry).absolute()) for entry in (str(folder / HIDDEN), *sys.path)
        ),
    }


@contextmanager
def _supervisor(head: Head) -> Iterator[subprocess.Popen[bytes]]:
    with (head.folder / _HEAD_LOG).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", head_process.__file__, str(head.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env=_head_environment(head.folder),
            start_new_session=True,
        )
    head.pid = process.pid
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        yield process
    finally:
        # Closing the pipe is not enough if a fork of this process holds it too.
        with suppress(BrokenPipeError), process.stdin, process.stdout:
            process.stdin.write(head_process.STAY if head.stays else b"\n")
        if head.stays:
            threading.Thread(target=process.wait, daemon=True).start()
        elif process.wait() != 0:
            head_process.kill_session(process.pid)


def _await_address(head: subprocess.Popen[bytes], folder: Path) -> str:
    assert head.stdout is not None
    poll = select.poll()
    poll.register(head.stdout, select.POLLIN)
    if not poll.poll(_START_TIMEOUT_S * 1000):
        raise HostError(f"Ray did not start within {_START_TIMEOUT_S} s.")
    address: str = head.stdout.readline().decode().strip()
    if not address:
        lines = (folder / _HEAD_LOG).read_text(errors="replace").strip().splitlines()
        raise HostError(f"Ray did not start: {lines[-1] if lines else 'its process was killed'}")
    return address
