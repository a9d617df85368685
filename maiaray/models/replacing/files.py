"""Which of the shipped kernels and collectives users' files replace."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from maiaray.errors import InputError, ProgramError, UserCodeError
from maiaray.inputs.user_code import UserFile
from maiaray.kernels.calls import CALLS
from maiaray.systems.keys import suggest

COLLECTIVES = ("all_reduce", "all_gather", "all_to_all")
REFUSED = "refused"
"""The kind of finding."""

_USUAL_TOLERANCE = 0.03
"""Leaves room for a few steps in BF16."""


@dataclass(frozen=True)
class Replacement:
    name: str
    file: UserFile
    tolerance: float
    checked: bool

    @property
    def where(self) -> str:
        return self.file.line_of(self._function)

    def __call__(self, argument: object) -> object:
        """What the language refuses is the file's error, unless another share of SRAM may help."""
        try:
            with self.file.running():
                return self._function(argument)
        except ProgramError as error:
            if error.finding.kind in ("overflow", "out-of-bounds", "unsuited"):
                raise
            raise UserCodeError(str(error)) from error

    def refused(self, occasion: str, cause: str) -> ProgramError:
        file, _, line = self.where.rpartition(":")
        message = f"{self.where}: {self.name} is refused {occasion}.\n{cause}"
        return ProgramError(message, kind=REFUSED, source=(file, int(line)))

    @property
    def _function(self) -> Callable[[Any], object]:
        function: Callable[[Any], object] = self.file.names()[self.name]
        return function


def replacements_in(files: Iterable[UserFile], checked: bool) -> tuple[Replacement, ...]:
    known = (*CALLS, *COLLECTIVES)
    found: dict[str, Replacement] = {}
    for file in files:
        names = file.names()
        tolerance = names.get("TOLERANCE", _USUAL_TOLERANCE)
        if not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
            raise UserCodeError(f"TOLERANCE in {file} is a share below 1, not {tolerance!r}.")
        if not (own := [name for name in known if callable(names.get(name))]):
            hints = (suggest(name, known) for name in names if name.islower())
            raise UserCodeError(
                f"{file} replaces nothing: it has no function named {', '.join(known)}. "
                f"{next(filter(None, hints), '').strip()}".strip()
            )
        for name in own:
            if name in found:
                raise InputError(f"Both {found[name].file} and {file} replace {name}. Give one.")
            found[name] = Replacement(name, file, tolerance, checked)
    return tuple(found[name] for name in sorted(found))
