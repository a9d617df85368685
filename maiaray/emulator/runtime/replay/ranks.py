"""A partition's players: those of the run's own replayed workload, and of its background."""

from collections.abc import Mapping
from functools import cache, partial

from maiaray.emulator.chip.listing import Listing
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.replay.player import Player, Stage
from maiaray.emulator.trace.records import Recorder, Words


class ReplayRanks:
    def __init__(self, setup: Setup, nics: Mapping[int, Nic]) -> None:
        self.records = Words()
        self.recorder = Recorder(False, setup.detail != "summary", False)
        self._unrecorded = Recorder(False, False, False)
        self.leading: dict[int, Player] = {}
        """By the run's rank. The run lasts until these have ended."""
        self._background: dict[int, Player] = {}
        channel, kinds = setup.system.nic.channels, setup.kinds
        listings = {
            id(each): cache(partial(Listing, system=each, values=False, recorded=False))
            for each in (setup.system, *kinds)
        }
        for number, script in enumerate((setup.script, setup.background)):
            if script is None:
                continue
            recorder = (self.recorder, self._unrecorded)[number]
            for own in script.nodes:
                if (rank := script.ranks[own]) in nics:
                    listing = listings[id(kinds[rank] if kinds else setup.system)]
                    stage = Stage(script, number, channel, recorder, self.records, listing)
                    (self.leading, self._background)[number][rank] = Player(stage, own, nics[rank])
                    nics[rank].listener = partial(self._hear, rank)
                    if number:
                        nics[rank].background_channel = channel
            channel += script.channels

    @property
    def digest(self) -> int:
        return self.recorder.digest.total + self._unrecorded.digest.total

    def _hear(self, rank: int, signal: int) -> None:
        (self.leading, self._background)[signal % 2][rank].hear(signal // 2)
