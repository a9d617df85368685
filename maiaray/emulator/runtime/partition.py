"""A set of chips and switches. The calling process and Ray actors drive the same class."""

import time
from collections import Counter
from collections.abc import Iterator
from copy import copy
from functools import lru_cache

import numpy as np

from maiaray.emulator.checks.stalls import stalls
from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.chip.usage import UsageMeter
from maiaray.emulator.chip.value_probes import Probes
from maiaray.emulator.fabric.arrival_bounds import ArrivalBounds
from maiaray.emulator.fabric.link_counters import port_records
from maiaray.emulator.fabric.network import PacketNetwork
from maiaray.emulator.fabric.switch import Switch
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.fabric.user_congestion import UserCongestion
from maiaray.emulator.fast_forward.controller import FastForward
from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.fast_forward.sharing import ChipsDifferError, Guess, Sharing
from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.audit import Auditor
from maiaray.emulator.runtime.channel import ZmqChannel
from maiaray.emulator.runtime.cores import core_for_each
from maiaray.emulator.runtime.garbage import collect_between_launches
from maiaray.emulator.runtime.messages import Ending, LaunchRequest, Reply, Setup
from maiaray.emulator.runtime.replay.lockstep import Lockstep
from maiaray.emulator.runtime.replay.player import Player, ReplayRanks
from maiaray.emulator.runtime.synchronise import Synchroniser
from maiaray.emulator.runtime.work_limits import Effort
from maiaray.emulator.sim.node_queues import NodeQueues
from maiaray.emulator.trace.records import Recorder
from maiaray.emulator.trace.words import DETAILS, RecordChunk
from maiaray.errors import MaiarayError
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System

LEAST_CHIPS_TO_DEFER = 16
"""The full queues of fewer fit in the CPU's cache."""

_PROGRESS_S = 0.5
_EVENTS_BETWEEN_PAUSES, _EVENTS_BEFORE_DELIVERY = 10_000, 20
_CHUNK_WORDS = 1 << 17
"""Small enough to stay in the cache, and in memory that is already mapped."""
_MOST_HELD_WORDS = 1 << 25
"""While chips share, their rows are held back, since the launch may start again."""
_DECODED_KEPT = 32


class Partition:
    def __init__(
        self, setup: Setup, index: int, channel: ZmqChannel | None, alike: Guess = ()
    ) -> None:
        """Its first launch takes chips to be `alike`, and raises ChipsDifferError if wrongly."""
        self._setup, self._index, self._alike = setup, index, alike
        system = setup.system
        depth = DETAILS.index(setup.detail)
        self._recorder = Recorder(
            setup.checked or depth >= DETAILS.index("instructions"),
            depth >= DETAILS.index("ops"),
            depth >= DETAILS.index("packets"),
        )
        plan = setup.plan()
        self._plays = bool(setup.graph or setup.background)
        # The first NaN must be the first in time, and only programs say what they await.
        self._is_free = len(setup.owners) > 1 and not (
            any(setup.owners) or self._plays or setup.stops_at_nan or plan.lossy
        )
        """Its chips may run ahead of each other."""
        # Otherwise, within a tray, a NIC may stop the clock at any moment.
        per_node_queues = plan.leaves_tray or self._is_free
        network = PacketNetwork(
            plan, setup.owners, index, self._recorder, setup.seed, per_node_queues
        )
        self._network = network
        self._scheduler = network.scheduler
        self._kinds = plan.kinds
        bounds = ArrivalBounds(setup.owners, index, plan.direct_ps, system.nic.startup_ps)
        self._nics: dict[int, Nic] = {}
        for rank, owner in enumerate(setup.owners):
            if owner == index:
                probes = Probes(rank, plan.kinds[rank].chip, setup.stops_at_nan)
                datapath = Datapath(plan.kinds[rank], setup.values, (setup.seed, rank), probes)
                self._nics[rank] = Nic(network, rank, datapath, bounds)
        sees_issues = setup.values or self._plays or self._recorder.keeps_instructions
        if len(setup.owners) >= LEAST_CHIPS_TO_DEFER and not sees_issues:
            for rank, nic in self._nics.items():
                nic.chip.defer(plan.kinds[rank].control.queue_depth)
        if setup.scheme is not None:
            user_congestion = UserCongestion(setup.scheme, plan, setup.seed)
            for nic in self._nics.values():
                nic.scheme = user_congestion
        for switch in plan.switches() if len(plan.chips) > 1 else ():
            if network.owners[switch] == index:
                Switch(network, switch)
        self._replay = ReplayRanks(setup, self._nics)
        memories = {rank: nic.chip.datapath.memory for rank, nic in self._nics.items()}
        self._auditor = Auditor(plan, memories)
        self._running: dict[int, Nic] = {}
        """The NICs whose chips have a program."""
        self._synchroniser: Synchroniser | None = None
        if self._plays:
            self._synchroniser = Lockstep(network, self._nics, bounds, channel)
            self._synchroniser.has_work = self._has_work if setup.background else None
        elif channel is not None:
            self._synchroniser = Synchroniser(network, self._nics, bounds, channel)
        self._is_parallel = any(setup.owners) and core_for_each(max(setup.owners) + 1)
        self._may_skip = setup.may_skip and not (plan.lossy or self._recorder.keeps_instructions)
        self._fast_forward: FastForward | None = None
        self._skipped = 0
        self._sharing: Sharing | None = None
        self._outlines: dict[int, Outline] = {}
        self._programs: dict[int, Program] = {}
        self._executables: dict[int, Executable] = {}
        self._replies: Iterator[Reply] = iter(())

    def launch(self, launch: LaunchRequest) -> Reply:
        self._replies = self._run(launch)
        return self.resume()

    def resume(self) -> Reply:
        # Hardware neither warns nor stops at an infinity or a NaN.
        with np.errstate(all="ignore"):
            try:
                return next(self._replies)
            except MaiarayError:
                if self._sharing:
                    # So that it is found, and told, as without sharing.
                    raise ChipsDifferError(()) from None
                raise

    def content(self, chip: int, buffer: str) -> Array:
        return self._nics[chip].chip.datapath.content(buffer)

    def _run(self, launch: LaunchRequest) -> Iterator[Reply]:
        self._begin(launch)
        recorder, synchroniser = self._recorder, self._synchroniser
        more = synchroniser is None or synchroniser.exchange()
        tables = (*recorder.tables(), self._replay.records, self._replay.recorder.messages)
        replied_s = time.monotonic()
        # Otherwise this would compute on while a peer waits for packets that are ready, and from
        # then on the two would alternate. That is worth more rounds only if each has a core.
        prompt = self._is_parallel and self._network.awaits and self._setup.values
        events = _EVENTS_BEFORE_DELIVERY if prompt else _EVENTS_BETWEEN_PAUSES
        forward, sharing = self._fast_forward, self._sharing
        while more:
            is_level = self._scheduler.run(events)
            if sharing:
                sharing.require_alike(is_level)
            if forward:
                more = forward.resume(is_level)
                for chunk in forward.overflow:
                    yield Reply(chunk, None, self._scheduler.now_ps, self._efforts())
            elif is_level or (prompt and self._network.outboxes):
                more = synchroniser is not None and synchroniser.exchange()
            words = sum(each.size for each in tables) + (forward.held_words if forward else 0)
            if sharing and words > _MOST_HELD_WORDS:
                raise ChipsDifferError(())
            if (words > _CHUNK_WORDS and not sharing) or time.monotonic() > replied_s + _PROGRESS_S:
                chunk = RecordChunk() if sharing else self._drain({})
                yield Reply(chunk, None, self._scheduler.now_ps, self._efforts())
                replied_s = time.monotonic()
        self._end_chips()
        operations = {
            number: bytes(nic.chip.counters.operations()) for number, nic in self._running.items()
        }
        yield Reply(self._drain(operations), self._ending(launch), efforts=self._efforts())

    def _end_chips(self) -> None:
        chips = [nic.chip for nic in self._running.values()]
        for chip in chips:
            chip.catch_up()
            chip.end()
        if self._fast_forward:
            self._fast_forward.end()
            self._skipped += self._fast_forward.skipped
        if self._sharing:
            if any(stalls(chip) for chip in chips):
                raise ChipsDifferError(())
            self._sharing.hand_back()
            self._skipped += sum(self._nics[rank].chip.retired for rank in self._sharing.leader_of)
            self._sharing = None

    def _efforts(self) -> dict[int, Effort]:
        return {self._index: self._auditor.total} if any(self._auditor.total) else {}

    def _begin(self, launch: LaunchRequest) -> None:
        system = self._setup.system
        collect_between_launches(is_first=not self._programs)
        for number in launch.dropped_programs:
            del self._programs[number]
            self._executables.pop(number, None)
            self._outlines.pop(number, None)
        self._programs |= launch.new_programs
        self._running = {n: nic for n, nic in self._nics.items() if n < len(launch.programs)}
        for rank in self._running:
            if (number := launch.programs[rank]) not in self._executables:
                values, recorded = self._setup.values, self._recorder.keeps_instructions
                shared, outline = _decoded(
                    self._programs[number], self._kinds[rank], values, recorded
                )
                self._executables[number], self._outlines[number] = copy(shared), outline
                self._auditor.watch(self._executables[number])
        running_ps = launch.start_ps + system.control.launch_ps
        if not self._plays:
            self._scheduler.restart(running_ps)
        programs = [self._programs[number] for number in set(launch.programs)]
        if self._synchroniser is not None:
            self._synchroniser.begin(programs)
        is_quiet = not any(each.signals_other_chips for each in programs)
        if self._is_free and isinstance(self._scheduler, NodeQueues):
            self._scheduler.runs_ahead = is_quiet and not self._may_skip
        executables = {rank: self._executables[launch.programs[rank]] for rank in self._running}
        for rank, nic in self._running.items():
            nic.chip.datapath.admit(executables[rank].program)
            for loader in launch.loaders:
                for write in loader(rank):
                    nic.chip.datapath.write(*write)
        skips, alike, self._alike = self._may_skip and is_quiet, self._alike, ()
        outlines = {rank: self._outlines[launch.programs[rank]] for rank in self._running}
        sharing = Sharing(alike if skips else (), self._running, executables, outlines)
        self._auditor.begin(Counter(sharing.leader_of.values()))
        self._sharing = sharing if sharing.leader_of else None
        chips = {n: nic.chip for n, nic in self._running.items() if n not in sharing.leader_of}
        for rank, chip in chips.items():
            chip.begin(executables[rank], rank, launch.arguments, running_ps)
        if self._plays:
            self._scheduler.refresh()
        self._fast_forward = None
        if skips and chips:
            outlines = {rank: outlines[rank] for rank in chips}
            self._fast_forward = FastForward(self._network, chips, outlines, sharing.leader_of)

    def _has_work(self) -> bool:
        return any(each.left for each in self._replay.foreground.values()) or any(
            nic.chip.outstanding for nic in self._running.values()
        )

    def _drain(self, operations: dict[int, bytes]) -> RecordChunk:
        held = self._fast_forward.deliver() if self._fast_forward else None
        instructions, operands, messages, flows, packets = (
            each.drain() for each in self._recorder.tables()
        )
        messages, flows = held or (messages, flows)
        played = self._replay.records.drain(), self._replay.recorder.messages.drain()
        return RecordChunk(instructions, operands, messages, flows, packets, operations, *played)

    def _ending(self, launch: LaunchRequest) -> Ending:
        nics = self._nics.values()
        chips, players = [nic.chip for nic in self._running.values()], self._replay.foreground
        workers: list[Chip | Player] = [*chips, *players.values()]
        unreached = tuple((nic.rank, peer) for nic in nics for peer in nic.unreached)
        meter = UsageMeter()
        return Ending(
            end_ps=max((each.end_ps for each in workers), default=0),
            digest=self._recorder.digest.total + self._replay.digest,
            rounds=0 if self._synchroniser is None else self._synchroniser.rounds,
            network_bytes=sum(nic.sent_bytes for nic in nics),
            data_packets=sum(nic.data_packets for nic in nics),
            retransmits=sum(nic.retransmits for nic in nics),
            ports=port_records(self._network),
            unreached=unreached,
            stopped=(
                *(chip.chip for chip in chips if chip.stopped),
                *(rank for rank, each in players.items() if each.stopped),
            ),
            instructions=sum(each.retired for each in workers),
            skipped=self._skipped,
            stalls=tuple(stall for chip in chips if not chip.stopped for stall in stalls(chip)),
            snapshots=tuple(each for nic in nics for each in nic.chip.datapath.probes.drain()),
            usages={
                number: meter.measure(nic.chip, _links_bytes(nic), self._kinds[number])
                for number, nic in self._nics.items()
                if number in self._running or number in players
            },
            background_bytes=sum(nic.background_bytes for nic in nics),
            unplayed=sum(each.left for each in players.values()),
            reached_ps=self._synchroniser.reached_ps if self._plays and self._synchroniser else 0,
            contents={
                (number, name): nic.chip.datapath.content(name).tobytes()
                for number, nic in self._nics.items()
                for name in launch.reads
                if name in nic.chip.datapath.memory
            },
        )


@lru_cache(_DECODED_KEPT)
def _decoded(
    program: Program, system: System, values: bool, recorded: bool
) -> tuple[Executable, Outline]:
    """The cost profiler runs one program on many partitions."""
    executable = Executable(program, system, values, recorded)
    return executable, Outline(executable)


def _links_bytes(nic: Nic) -> list[int]:
    ports = (port for group in nic.port_groups for port in group.ports if not port.loops_back)
    return [port.sent_bytes for port in sorted(ports, key=lambda port: port.cable)]
