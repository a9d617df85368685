"""Users' programs as real processes, whose descendants can all be found."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

HANG_S = 180


class Program:
    """A user's program with a home, a temporary folder and a process group of its own."""

    def __init__(self, root: Path, source: str, wrapper: tuple[str, ...], **variables: str) -> None:
        self.home, self.temp, self.mark = root / "home", root / "t", str(root)
        # A checkout in the working directory must not hide the installed package from workers.
        for folder in (self.home, self.temp, root / "work" / "maiaray"):
            folder.mkdir(parents=True)
        (root / "work" / "maiaray" / "__init__.py").touch()
        (root / "program.py").write_text(source)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
        own = {"HOME": str(self.home), "TMPDIR": str(self.temp), "TEST_MARK": self.mark}
        # Ray's process titles would otherwise overwrite the mark in their environment.
        own["SPT_NOENV"] = "1"
        self.work, self.variables = root / "work", inherited | own | variables
        self.process = self.start(*wrapper, sys.executable, str(root / "program.py"))

    def start(self, *command: str) -> subprocess.Popen[str]:
        """Another program of the same user."""
        return subprocess.Popen(
            command,
            cwd=self.work,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A test run in a shell's background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )

    def processes(self) -> list[psutil.Process]:
        found = psutil.process_iter(["environ"], ad_value=None)
        return [p for p in found if (p.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def leftovers(self) -> list[object]:
        return [*self.processes(), *self.temp.iterdir(), *self.home.iterdir()]

    def await_running(self) -> None:
        assert self.process.stdout is not None
        assert self.process.stdout.readline() == "running\n"
        assert "raylet" in {process.name() for process in self.processes()}
        assert any(self.temp.iterdir())

    def await_starting(self) -> None:
        wait_until(lambda: any(self.temp.glob("*/session_*/logs/gcs_server.out")))

    def finish(self) -> tuple[int, str]:
        output, _ = self.process.communicate(timeout=HANG_S)
        return self.process.returncode, output


@contextmanager
def running(source: str, wrapper: tuple[str, ...] = (), **variables: str) -> Iterator[Program]:
    # Short, so that Ray's folder goes inside it.
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        program = Program(Path(root), source, wrapper, **variables)
        try:
            yield program
        finally:
            for process in program.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            program.process.communicate()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)
