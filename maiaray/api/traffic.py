"""Raw sends in the patterns by which networks are judged."""

import os
from dataclasses import dataclass

import numpy as np

from maiaray.api.common import jobs
from maiaray.api.common.hosting import PodChoice, choose_hosts, retried
from maiaray.api.common.jobs import INPUT, OUTPUT, Chips, RandomInput, spread_s
from maiaray.api.common.session import Background, Faults, Result, Session
from maiaray.api.common.transports import Transport
from maiaray.emulator.runtime.messages import Loader
from maiaray.emulator.runtime.replay.graph import Call
from maiaray.emulator.trace.words import Detail
from maiaray.errors import CapacityError, InputError, quote
from maiaray.lang import Kernel, ceil_div, int32, uint8
from maiaray.systems import Overrides, System

PATTERNS = ("flow", "permutation", "incast")

_SEND = "send"


@dataclass(frozen=True, kw_only=True)
class TrafficRun(Result):
    flows: int
    data_packets: int
    """Sent for the first time."""
    flow_time_s: dict[str, float]
    """From a send's start to its last acknowledgement."""
    correct: bool | None


@retried
def traffic(
    pattern: str,
    *,
    chips: Chips,
    size: int | str,
    values: bool = False,
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    transport: Transport = None,
    background: Background = None,
    actors: int | str = "auto",
    address: str | None = None,
    pod: PodChoice = None,
    retries: int = 0,
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "ops",
    seed: int = 0,
    progress: bool = False,
) -> TrafficRun:
    """Sends of `size` bytes: the first chip to the last, each to one other, or all to the first."""
    where = choose_hosts(actors, address, pod, retries)
    session = Session("traffic", where, out, detail, seed, faults, progress, transport, background)
    hardware = jobs.resident_system(system, overrides, profile)
    if pattern not in PATTERNS:
        raise InputError(
            f"There is no pattern {quote(str(pattern))}. There are {', '.join(PATTERNS)}."
        )
    numbers, size_bytes = jobs.choose_chips(chips, hardware), jobs.size_bytes_of(size)
    count = len(numbers)
    if count < 2:
        raise InputError("Traffic needs at least 2 chips.")
    targets = _targets(pattern, count, seed)
    if values:
        jobs.require_room_for_values(count * size_bytes * (count if pattern == "incast" else 2))
    kernel = Kernel(hardware, chips=numbers, name=pattern)
    _write(kernel, pattern, targets, size_bytes)
    try:
        program = kernel.build()
    except CapacityError as error:
        raise InputError(str(error).splitlines()[0]) from None
    random = RandomInput(seed, size_bytes, uint8)
    settings = {"pattern": pattern, "size": size_bytes}
    with session.open(hardware, numbers, values, settings, launches=[Call(program, {})]) as running:
        loaders: list[Loader] = [kernel._inputs, *[random] * values]
        outcome = running.launch([program] * count, {}, loaders, [OUTPUT] * values)
    correct = None
    if values:
        correct = all(
            outcome.contents[target, OUTPUT][(source - 1) * size_bytes * (pattern == "incast") :][
                :size_bytes
            ]
            == random.values(source).astype(np.uint8).tobytes()
            for source, target in targets.items()
        )
    operations = outcome.operations
    sends = operations["operation"] == program.first_operations[program.labels.index(_SEND)]
    return session.conclude(
        TrafficRun,
        flows=len(targets),
        data_packets=running.data_packets,
        flow_time_s=spread_s((operations["end_ps"] - operations["start_ps"])[sends]),
        correct=correct,
    )


def _targets(pattern: str, count: int, seed: int) -> dict[int, int]:
    if pattern == "flow":
        return {0: count - 1}
    if pattern == "incast":
        return dict.fromkeys(range(1, count), 0)
    order = np.random.default_rng(seed).permutation(count)
    return dict(sorted(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True)))


def _write(kernel: Kernel, pattern: str, targets: dict[int, int], size_bytes: int) -> None:
    device, rank, last = kernel.device, kernel.rank, kernel.chips - 1
    source = device.buffer(size_bytes, uint8, INPUT)
    inbox = device.buffer(
        (last if pattern == "incast" else 1, size_bytes), uint8, OUTPUT, manual=True
    )
    if pattern == "permutation":
        senders = {target: sender for sender, target in targets.items()}
        peers = [[targets[each], senders[each]] for each in range(kernel.chips)]
        table = kernel.input("peers", peers, int32, per_chip=True, control=True)
        to, of = kernel.load(table[0], 0, last), kernel.load(table[1], 0, last)
        device.network.receive(inbox, of)
        with kernel.operation(_SEND):
            device.network.send(source, to)
    elif pattern == "flow":
        with kernel.when(rank == last):
            device.network.receive(inbox, 0)
        with kernel.when(rank == 0), kernel.operation(_SEND):
            device.network.send(source, last)
    else:
        # One channel's queue would let only so many start at once.
        each = max(kernel.system.control.queue_depth, ceil_div(last, kernel.system.nic.channels))
        for channel, first in enumerate(range(0, last, each)):
            count = min(each, last - first)
            for turn in kernel.loop(count * (rank == 0)):
                device.network[channel].receive(inbox[first + turn], first + turn + 1)
            with kernel.when((rank > first) * (rank <= first + count)), kernel.operation(_SEND):
                device.network[channel].send(source, 0)
