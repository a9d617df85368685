"""Embedded Rays that stay up for a pod. A small file in the user's state folder leads to each."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from maiaray.emulator.runtime.ray.embedded import Head
from maiaray.emulator.runtime.ray.head_process import kill_session
from maiaray.errors import HostError, InputError

_STOP_S = 20


def _folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(state), "maiaray", "pods")  # noqa: PTH111 (Path may raise)


def names() -> list[str]:
    return sorted(file.stem for file in _folder().glob("*.json") if find(file.stem))


def leave_running(name: str, head: Head) -> None:
    note = {"pid": head.pid, "folder": str(head.folder), "at": head.address}
    try:
        _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        (draft := _folder() / f"{name}.{os.getpid()}").write_text(json.dumps(note))
        try:
            os.link(draft, _folder() / f"{name}.json")
        finally:
            draft.unlink()
    except FileExistsError:
        raise InputError(f"Another command has just brought up the pod {name}.") from None
    except OSError as error:
        raise HostError(f"Cannot note the pod in {_folder()}: {error.strerror}.") from error
    head.stays = True


def find(name: str) -> Head | None:
    """A note whose process has gone, as after a restart, is removed."""
    file = _folder() / f"{name}.json"
    with suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
        note = json.loads(file.read_text())
        process = psutil.Process(note["pid"])
        # The process id may have been given to another since.
        if process.cmdline()[-1:] == [note["folder"]]:
            return Head(note["pid"], Path(note["folder"]), note["at"])
    with suppress(OSError):
        file.unlink()
    return None


def stop(name: str, head: Head) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(head.pid)
        process.terminate()
        deadline = time.monotonic() + _STOP_S
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                kill_session(head.pid)
                shutil.rmtree(head.folder, ignore_errors=True)
            time.sleep(0.02)
    (_folder() / f"{name}.json").unlink(missing_ok=True)
