"""A set of chips with one event queue. The calling process and Ray actors drive the same class."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from maiaray.checks.stalls import stalls
from maiaray.chip.datapath import Datapath
from maiaray.chip.engines import Chip
from maiaray.chip.listing import Listing
from maiaray.chip.probes import Probes
from maiaray.chip.usage import measure_usage
from maiaray.fabric.links import flight_ps
from maiaray.fabric.outlook import Outlook
from maiaray.fabric.transport import Nic
from maiaray.isa.program import Program
from maiaray.runtime.channel import Channel
from maiaray.runtime.orders import Ending, Launch, Reply, Setup
from maiaray.runtime.synchronise import Synchroniser
from maiaray.sim.events import EventQueue
from maiaray.trace.records import Recorder
from maiaray.trace.words import Chunk

_EVENTS_BETWEEN_PAUSES = 10_000
_CHUNK_WORDS = 1 << 17
"""Small enough to stay in the cache, and in memory that is already mapped."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Instructions leave no cycles behind, and looking for them took a fifth of a run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Partition:
    def __init__(self, setup: Setup, index: int, channel: Channel | None) -> None:
        self._setup = setup
        system = setup.system
        self._events = EventQueue()
        self._recorder = Recorder(
            setup.checked or setup.detail == "instructions", setup.detail != "summary"
        )
        outlook = Outlook(setup.owners, index, flight_ps(system), system.nic.startup_ps)
        self._nics: dict[int, Nic] = {}
        for number, owner in enumerate(setup.owners):
            if owner == index:
                probes = Probes(number, system.chip, setup.stops_at_nan)
                datapath = Datapath(system, setup.values, (setup.seed, number), probes)
                chip = Chip(number, system, self._events, self._recorder, datapath)
                self._nics[number] = Nic(chip, system, outlook, self._nics)
        self._synchroniser = (
            None if channel is None else Synchroniser(self._events, self._nics, outlook, channel)
        )
        self._programs: dict[int, Program] = {}
        self._listings: dict[int, Listing] = {}
        self._replies: Iterator[Reply] = iter(())

    def launch(self, launch: Launch) -> Reply:
        self._replies = self._run(launch)
        return self.resume()

    def resume(self) -> Reply:
        # Hardware neither warns nor stops at an infinity or a NaN.
        with np.errstate(all="ignore"), _collector_paused():
            return next(self._replies)

    def _run(self, launch: Launch) -> Iterator[Reply]:
        self._begin(launch)
        recorder, synchroniser = self._recorder, self._synchroniser
        more = synchroniser is None or synchroniser.exchange()
        while more:
            if self._events.run(_EVENTS_BETWEEN_PAUSES):
                more = synchroniser is not None and synchroniser.exchange()
            if recorder.instructions.size + recorder.messages.size > _CHUNK_WORDS:
                yield Reply(self._drain({}), None)
        operations = {number: bytes(nic.chip.operations) for number, nic in self._nics.items()}
        yield Reply(self._drain(operations), self._ending(launch))

    def _begin(self, launch: Launch) -> None:
        system = self._setup.system
        self._programs |= launch.new_programs
        for number in {launch.programs[chip] for chip in self._nics} - self._listings.keys():
            self._listings[number] = Listing(self._programs[number], system)
        running_ps = launch.start_ps + system.control.launch_ps
        self._events.restart(running_ps)
        for number, nic in self._nics.items():
            listing = self._listings[launch.programs[number]]
            nic.chip.datapath.admit(listing.program)
            for loader in launch.loaders:
                for write in loader(number):
                    nic.chip.datapath.write(*write)
            nic.chip.begin(listing, number, launch.arguments, running_ps)
        if self._synchroniser is not None:
            self._synchroniser.begin(running_ps)

    def _drain(self, operations: dict[int, bytes]) -> Chunk:
        words = (self._recorder.instructions, self._recorder.operands, self._recorder.messages)
        return Chunk(words[0].drain(), words[1].drain(), words[2].drain(), operations)

    def _ending(self, launch: Launch) -> Ending:
        nics = self._nics.values()
        for nic in nics:
            nic.chip.end()
        return Ending(
            end_ps=max(nic.chip.end_ps for nic in nics),
            digest=self._recorder.digest.total,
            rounds=0 if self._synchroniser is None else self._synchroniser.rounds,
            network_bytes=sum(nic.sent_bytes for nic in nics),
            instructions=sum(nic.chip.retired for nic in nics),
            stalls=tuple(stall for nic in nics for stall in stalls(nic.chip)),
            snapshots=tuple(each for nic in nics for each in nic.chip.datapath.probes.drain()),
            usages={
                number: measure_usage(nic.chip, nic.links(), self._setup.system)
                for number, nic in self._nics.items()
            },
            contents={
                (number, name): nic.chip.datapath.memory.content(name).tobytes()
                for number, nic in self._nics.items()
                for name in launch.reads
            },
        )
