"""Which system each chip of a run was: a pool may have its own."""

from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems import System, load_system


class Pools:
    def __init__(self, trace: TraceReader) -> None:
        self._main, self._others = trace.system, dict[int, System]()
        for each in trace.description.get("other_systems", ()):
            system = load_system("maia200", {own["key"]: own["text"] for own in each["parameters"]})
            self._others |= dict.fromkeys(each["chips"], system)

    def system_of(self, chip: int) -> System:
        return self._others.get(chip, self._main)

    def group(self, chips: list[int]) -> list[tuple[System, list[int]]]:
        """The chips that share a system."""
        groups: dict[int, list[int]] = {}
        for chip in sorted(chips):
            groups.setdefault(id(self.system_of(chip)), []).append(chip)
        return [(self.system_of(own[0]), own) for own in groups.values()]
