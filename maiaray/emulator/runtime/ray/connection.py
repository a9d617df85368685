"""This process as a quiet driver of a Ray that is already running."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType

from maiaray.emulator.runtime.interrupts import signals_deferred, sigterm_exits
from maiaray.errors import HostError, InputError

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
_REACH_S, _SILENCE_S = 5, 10

_silent_until: dict[str, float] = {}


def connected_ray() -> ModuleType | None:
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


@contextmanager
def ray_at(address: str, variables: Mapping[str, str] | None = None) -> Iterator[ModuleType]:
    """Yield the `ray` module, connected to that cluster. `variables` replace the user's."""
    if (joined := connected_ray()) is not None:
        own = joined.get_runtime_context().gcs_address
        if address not in ("auto", own):
            raise InputError(
                f"This program is connected to the Ray at {own}, so it cannot also use {address}. "
                "Call ray.shutdown() first, or leave the address out."
            )
        yield joined
        return
    if variables is None:
        variables = {name: text for name, text in os.environ.items() if name.startswith("RAY_")}
    with cleaned_up() as stack:
        with signals_deferred():
            stack.enter_context(ray_variables({**variables, **NO_REPORTS}))
            import ray

        found = _locate(address)
        try:
            with signals_deferred():
                connect(stack, found)
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"The Ray at {found} wants its token. Put it in ~/.ray/auth_token, or name its "
                "file in RAY_AUTH_TOKEN_PATH."
            ) from None
        except Exception as error:
            raise HostError(f"Cannot join the Ray at {found}: {error}") from error
        yield ray


def _locate(address: str) -> str:
    """Ray itself would try a wrong address for minutes."""
    from ray._private import services

    if address == "auto":
        try:
            address = services.get_ray_address_from_environment(address, None)
        except ConnectionError:
            raise InputError(
                "--address auto found no Ray on this machine. Start one, or give HOST:PORT."
            ) from None
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or len(port) > 5 or int(port) >= 2**16:
        raise InputError(f"--address takes auto, or HOST:PORT of Ray's head, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_S).close()
    except (OSError, UnicodeError) as error:
        raise HostError(f"No Ray answers at {address}: {error}.") from None
    if not services.find_node_ids():  # type: ignore[no-untyped-call]
        raise InputError(
            f"This machine is no node of the Ray at {address}. Run the command on one, or through "
            "`ray job submit`, or join with `ray start --num-cpus=0` to take no chips."
        )
    return address


def head_answers(ray: ModuleType) -> bool:
    """Without its head, Ray's calls wait for a minute and then end the whole process."""
    address = ray.get_runtime_context().gcs_address
    if time.monotonic() > _silent_until.get(address, 0):
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _SILENCE_S).close()
            return True
        except OSError:
            _silent_until[address] = time.monotonic() + 60
    return False


def end_actor(ray: ModuleType, handle: object) -> None:
    if head_answers(ray):
        ray.kill(handle)


@contextmanager
def cleaned_up() -> Iterator[ExitStack]:
    """A stack that unwinds whole. A SIGTERM that the program does not handle raises SystemExit."""
    with sigterm_exits():
        stack = ExitStack()
        try:
            yield stack
        finally:
            with signals_deferred():
                stack.close()


@contextmanager
def ray_variables(ours: Mapping[str, str]) -> Iterator[None]:
    """In place of all of the user's Ray settings."""
    theirs = _pop_ray_variables()
    os.environ.update(ours)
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


def connect(stack: ExitStack, address: str) -> None:
    import ray
    from ray._private import ray_constants, utils, worker
    from ray.job_config import JobConfig

    # Ray read this setting when it was imported, which may have been before the variable was set.
    # If true, Ray finds its address by aiming a socket at a public DNS server.
    _replace(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Ray's handlers would displace the program's, and print a native stack on SIGTERM.
    _replace(stack, ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    _replace(stack, utils, "set_sigterm_handler", lambda _: None)
    # The raylet's warnings mean nothing to our users; failures still arrive as exceptions.
    _replace(stack, worker, "_worker_logs_enabled", False)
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


def _replace(stack: ExitStack, module: ModuleType, name: str, value: object) -> None:
    stack.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)
