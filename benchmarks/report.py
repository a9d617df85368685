"""One line of the benchmarks' table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    measured: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def holds(self) -> bool:
        return (self.at_least is None or self.measured >= self.at_least) and (
            self.at_most is None or self.measured <= self.at_most
        )

    def __str__(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = "" if not target else "ok" if self.holds else "MISSED"
        measured = f"{self.measured:,.2f} {self.unit}"
        return f"{self.what:52} {measured:>16}  {target:8} {verdict:6} {self.note}"
