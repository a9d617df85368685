"""A partition's players: those of the run's own replayed workload, and of its background."""

from collections.abc import Mapping
from functools import cache, partial

from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.replay.player import Player, ReplayShared
from maiaray.emulator.trace.records import Recorder, WordBuffer


class ReplayRanks:
    def __init__(self, setup: Setup, nics: Mapping[int, Nic]) -> None:
        self.records = WordBuffer()
        self.recorder = Recorder(False, setup.detail != "summary", False)
        self._unrecorded = Recorder(False, False, False)
        self.foreground: dict[int, Player] = {}
        """By the run's rank. The run lasts until these have ended."""
        self._background: dict[int, Player] = {}
        channel, kinds = setup.system.nic.channels, setup.kinds
        executables = {
            id(each): cache(partial(Executable, system=each, values=False, recorded=False))
            for each in (setup.system, *kinds)
        }
        for number, graph in enumerate((setup.graph, setup.background)):
            if graph is None:
                continue
            recorder = (self.recorder, self._unrecorded)[number]
            players = (self.foreground, self._background)[number]
            for own in graph.nodes:
                if (rank := graph.ranks[own]) in nics:
                    load = executables[id(kinds[rank] if kinds else setup.system)]
                    shared = ReplayShared(graph, number, channel, recorder, self.records, load)
                    players[rank] = Player(shared, own, nics[rank])
                    nics[rank].listener = partial(self._hear, rank)
                    if number:
                        nics[rank].background_channel = channel
            channel += graph.channels

    @property
    def digest(self) -> int:
        return self.recorder.digest.total + self._unrecorded.digest.total

    def _hear(self, rank: int, signal: int) -> None:
        (self.foreground, self._background)[signal % 2][rank].hear(signal // 2)
