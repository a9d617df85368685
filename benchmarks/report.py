"""One line of the benchmarks' table."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import truediv
from statistics import median


def _line(*cells: str) -> str:
    return "{:56} {:>16} {:>16} {:>12}  {:7} {:6} {:>8}  {}".format(*cells).rstrip()


HEADING = _line("Work", "Ours", "Against", "Measured", "Target", "", "Memory", "")


def medians(pairs: Iterable[tuple[float, float]]) -> tuple[float, float, float]:
    """Of each side, and of the pairs' own ratios, which a machine's drift leaves alone."""
    first, second = zip(*pairs, strict=True)
    return median(first), median(second), median(map(truediv, first, second))


@dataclass(frozen=True)
class Figure:
    what: str
    measured: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    ours: str = ""
    against: str = ""
    """These two are the sides of a ratio."""
    peak_bytes: int = 0

    @property
    def holds(self) -> bool:
        return (self.at_least is None or self.measured >= self.at_least) and (
            self.at_most is None or self.measured <= self.at_most
        )

    def __str__(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = " ".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None)
        verdict = "" if not target else "ok" if self.holds else "MISSED"
        measured = f"{self.measured:,.2f} {self.unit}"
        memory = f"{self.peak_bytes / 1e9:.2f} GB" * bool(self.peak_bytes)
        sides = self.ours, self.against
        return _line(self.what, *sides, measured, target, verdict, memory, self.note)
