"""A private Ray that contacts nothing but loopback and leaves nothing behind.

Ray's servers run under `ray_head.py` with an environment of their own, and this process connects
to them. So the program's own HOME is never changed, and it makes no difference whether the
program has imported Ray before.
"""

import logging
import os
import secrets
import select
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType

from maiaray.errors import HostError
from maiaray.runtime import ray_head
from maiaray.runtime.scratch import scratch_folder

_START_TIMEOUT_S = 120
_HEAD_LOG = "head.log"
_TOKEN = "token"
_BLAS_THREAD_VARIABLES = (
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@contextmanager
def embedded_ray() -> Iterator[ModuleType]:
    """Yield the `ray` module, connected to a Ray that ends with the block.

    If this process is already connected to a Ray, that one is used and left running. Within the
    block, a SIGTERM that the program does not handle raises SystemExit, so that clean-up runs.
    """
    imported = sys.modules.get("ray")
    if imported is not None and imported.is_initialized():
        yield imported
        return

    with _sigterm_exits():
        stack = ExitStack()
        try:
            yield _start(stack)
        finally:
            with _signals_deferred():
                stack.close()


def _start(stack: ExitStack) -> ModuleType:
    try:
        with _signals_deferred():
            folder = stack.enter_context(scratch_folder())
            (folder / _TOKEN).write_text(secrets.token_hex(32))
            # Without this file in its HOME, Ray asks cloud metadata addresses who hosts it.
            (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
            stack.enter_context(_ray_variables(folder))
            head = stack.enter_context(_head(folder))
            import ray  # While the head starts.

        address = _await_address(head, folder)
        with _signals_deferred():
            _connect(stack, address)
    except HostError:
        raise
    except Exception as error:
        raise HostError(f"Ray did not start: {error}") from error
    return ray


@contextmanager
def _ray_variables(folder: Path) -> Iterator[None]:
    """Replace all of the user's Ray settings: they are meant for another Ray."""
    theirs = _pop_ray_variables()
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(folder / _TOKEN),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_TMPDIR=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled:",
    )
    try:
        _reread_ray_variables()
        yield
    finally:
        _pop_ray_variables()
        os.environ.update(theirs)
        _reread_ray_variables()


def _reread_ray_variables() -> None:
    """Ray's native library remembers its settings and the first token that it reads."""
    if native := sys.modules.get("ray._raylet"):
        native.Config.initialize("")
        native.AuthenticationTokenLoader.instance().reset_cache()


def _pop_ray_variables() -> dict[str, str]:
    # Ray points PYTHONBREAKPOINT at its own debugger.
    names = [name for name in os.environ if name.startswith(("RAY_", "PYTHONBREAKPOINT"))]
    return {name: os.environ.pop(name) for name in names}


def _head_environment(folder: Path) -> dict[str, str]:
    return {
        # Caches and packages under the real home must still be found.
        "XDG_CACHE_HOME": os.path.expanduser("~/.cache"),  # noqa: PTH111 (Path raises if homeless)
        "PYTHONUSERBASE": site.getuserbase(),
        **os.environ,
        **dict.fromkeys(_BLAS_THREAD_VARIABLES, "1"),
        "HOME": str(folder),
        # Workers import exactly what this process would.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }


@contextmanager
def _head(folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (folder / _HEAD_LOG).open("wb") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", ray_head.__file__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env=_head_environment(folder),
            start_new_session=True,
        )
    with head:
        try:
            yield head
        finally:
            assert head.stdin is not None
            # Closing the pipe is not enough if a fork of this process holds it too.
            with suppress(BrokenPipeError):
                head.stdin.write(b"\n")
            if head.wait() != 0:
                ray_head.kill_session(head.pid)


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


def _connect(stack: ExitStack, address: str) -> None:
    import ray
    from ray._private import ray_constants, utils, worker
    from ray.job_config import JobConfig

    # Ray read this setting when it was imported, which may have been before the variable was set.
    # If true, Ray finds its address by aiming a socket at a public DNS server.
    stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Ray's handlers would displace the program's, and print a native stack on SIGTERM.
    stack.enter_context(_replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
    stack.enter_context(_replaced(utils, "set_sigterm_handler", lambda _: None))
    # The raylet's warnings mean nothing to our users; failures still arrive as exceptions.
    stack.enter_context(_replaced(worker, "_worker_logs_enabled", False))
    logger = logging.getLogger("ray")
    stack.callback(logger.setLevel, logger.level)
    stack.callback(ray.shutdown)
    ray.init(
        address=address,
        logging_level=logging.CRITICAL,
        log_to_driver=False,
        # Other jobs put the working directory first on the workers' path, where a checkout of
        # maiaray would hide the installed one.
        job_config=JobConfig(_client_job=True),
    )


@contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextmanager
def _handling(
    number: signal.Signals, handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    previous = signal.getsignal(number)
    # Only the main thread can set a handler, and one set from C cannot be put back.
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def _sigterm_exits() -> Iterator[None]:
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    terminated = False

    def terminate(number: int, _: FrameType | None) -> None:
        nonlocal terminated
        terminated = True
        sys.exit(128 + number)

    try:
        with _handling(signal.SIGTERM, terminate):
            yield
    finally:
        # Raised inside `ray.get`, the first SystemExit comes out with status 1.
        if terminated:
            sys.exit(128 + signal.SIGTERM)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back during steps that cannot be undone when half done."""
    received: list[int] = []

    def hold(number: int, _: FrameType | None) -> None:
        received.append(number)

    try:
        with _handling(signal.SIGINT, hold), _handling(signal.SIGTERM, hold):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
