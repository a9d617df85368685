"""The process that starts a private Ray and outlives it: `python head_process.py FOLDER`.

It leads a session of its own, which marks every process that Ray starts as its own and keeps the
terminal's Ctrl-C from them. It prints Ray's address, then waits for a byte or the end of its
standard input. So it also cleans up after a program that was killed outright.

Only `embedded_ray` may run this file: the environment that it gives keeps Ray on loopback.
"""

import ctypes
import os
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import psutil

STAY = b"s"
"""The byte that makes it wait for SIGTERM instead."""

# Ray starts one worker ahead of need for each CPU that it is told of; a tray has four chips.
_READY_WORKERS = 4
_OBJECT_STORE_BYTES = 256 * 2**20
_PR_SET_CHILD_SUBREAPER = 36


def kill_session(leader: int) -> None:
    """Kill the members of a session, other than the caller, and wait until they have ended."""
    while members := _running_members(leader):
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        time.sleep(0.005)


def _running_members(leader: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and os.getsid(pid) == leader:
                member = psutil.Process(pid)
                if member.status() != psutil.STATUS_ZOMBIE:
                    members.append(member)
    return members


def _collect_children() -> None:
    # Killing again covers a descendant that left the session, for which `wait` would block.
    while children := psutil.Process().children():
        for child in children:
            child.kill()
            os.waitpid(child.pid, 0)


def _start_ray(folder: str) -> str:
    # `ray.init` would also start an autoscaler, a log forwarder and, even with the dashboard
    # off, a server for usage statistics. They serve nothing here and cost seconds.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class Head(Node):
        def start_api_server(self, **_: object) -> None:
            pass

    config: dict[str, Any] = {"enable_metrics_collection": False, "enable_worker_prestart": True}
    parameters = RayParams(
        num_cpus=_READY_WORKERS,
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray annotates it as a string.
        no_monitor=True,
        _system_config=config,
    )
    head = Head(
        parameters, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True
    )
    return str(head.gcs_address)


def _launch(folder: str, report: int) -> NoReturn:
    try:
        os.write(report, f"{_start_ray(folder)}\n".encode())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main(folder: str) -> None:
    if sys.platform == "linux":
        # Adopt orphans: a container's first process often never collects them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ray's processes must not inherit the pipe, or a failed start would never close it.
    report = os.dup(1)
    os.dup2(2, 1)
    # A child does the starting, so that a request to stop is heard at any moment.
    if os.fork() == 0:
        _launch(folder, report)
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        os.close(report)
        if os.read(0, 1) == STAY:
            while True:
                os.wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_session(os.getpid())
        _collect_children()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
