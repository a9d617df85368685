"""The failures that users see. Each names its cause and maps to an exit status."""


class MaiarayError(Exception):
    """Base of every failure that is reported as a message instead of a traceback."""

    exit_status = 3


class ProgramError(MaiarayError):
    """The emulated program failed: a deadlock, a bad address, a mismatched message."""

    exit_status = 1


class CapacityError(ProgramError):
    """A program's buffers overflow a memory."""

    def __init__(self, message: str, memory: str = "", needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.memory = memory
        self.needed_bytes = needed_bytes


class InputError(MaiarayError):
    """What the user gave cannot be used, including a model that does not fit."""

    exit_status = 2


class HostError(MaiarayError):
    """The machine that runs the emulator failed: a dead worker, a full disk."""

    exit_status = 3
