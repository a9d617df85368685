"""The failures that users see. Each names its cause and maps to an exit status."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Something wrong with a kernel. docs/reference/checks.md lists the kinds."""

    kind: str
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return self.message


class MaiarayError(Exception):
    """Base of every failure that is reported as a message instead of a traceback."""

    exit_status = 3


class ProgramError(MaiarayError):
    """The emulated program failed: a deadlock, a bad address, a mismatched message."""

    exit_status = 1

    def __init__(
        self, message: str = "", *, kind: str = "invalid", source: tuple[str, int] | None = None
    ) -> None:
        super().__init__(message)
        self.finding = Finding(kind, message, *(source or ()))


class CapacityError(ProgramError):
    """A program's buffers overflow a memory."""

    def __init__(
        self,
        message: str,
        memory: str = "",
        needed_bytes: int = 0,
        source: tuple[str, int] | None = None,
    ) -> None:
        super().__init__(message, kind="overflow", source=source)
        self.memory = memory
        self.needed_bytes = needed_bytes


class InputError(MaiarayError):
    """What the user gave cannot be used, including a model that does not fit."""

    exit_status = 2


class UserCodeError(InputError):
    """A user's Python failed. No other layout would mend that, so a search does not go on."""


class HostError(MaiarayError):
    """The machine that runs the emulator failed: a dead worker, a full disk."""

    exit_status = 3


def quote(text: str) -> str:
    """The user's words for a message: on one line, printable and short."""
    shown = "".join(char if char.isprintable() else " " for char in text[:60])
    return f"`{shown}...`" if len(text) > 60 else f"`{shown}`"


def text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
