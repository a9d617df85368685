"""Raw sends in the patterns by which networks are judged."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from maiaray.api.options.commands import TrafficOptions
from maiaray.api.session.hosts import emulating
from maiaray.api.session.session import LaunchResult, Session
from maiaray.api.setup import network
from maiaray.api.setup.network import INPUT, OUTPUT, RandomInput, time_percentiles_s
from maiaray.emulator.runtime.messages import Loader
from maiaray.emulator.runtime.replay_graph import Invocation
from maiaray.errors import CapacityError, InputError, quote
from maiaray.lang import Kernel, ceil_div, int32, uint8

PATTERNS = ("flow", "permutation", "incast")

_SEND = "send"


@dataclass(frozen=True, kw_only=True)
class TrafficRun(LaunchResult):
    flows: int
    data_packets: int
    """Sent for the first time."""
    flow_time_s: dict[str, float]
    """From a send's start to its last acknowledgement."""
    correct: bool | None


@emulating("traffic")
def traffic(pattern: str, **options: Unpack[TrafficOptions]) -> TrafficRun:
    """Sends of `size` bytes: the first chip to the last, each to one other, or all to the first."""
    session = Session("traffic", options)
    system = network.system_without_launch(options)
    if pattern not in PATTERNS:
        raise InputError(
            f"There is no pattern {quote(str(pattern))}. There are {', '.join(PATTERNS)}."
        )
    numbers = network.choose_chips(options["chips"], system)
    size_bytes, values = network.size_bytes_of(options["size"]), options["values"]
    count, seed = len(numbers), session.seed
    if count < 2:
        raise InputError("Traffic needs at least 2 chips.")
    targets = _targets(pattern, count, seed)
    if values:
        network.require_room_for_values(count * size_bytes * (count if pattern == "incast" else 2))
    kernel = Kernel(system, chips=numbers, name=pattern)
    _write(kernel, pattern, targets, size_bytes)
    try:
        program = kernel.build()
    except CapacityError as error:
        raise InputError(str(error).splitlines()[0]) from None
    random = RandomInput(seed, size_bytes, uint8)
    settings = {"pattern": pattern, "size": size_bytes}
    with session.open(
        system, numbers, values, settings, launches=[Invocation(program, {})]
    ) as running:
        loaders: list[Loader] = [kernel._inputs, *[random] * values]
        outcome = running.launch([program] * count, {}, loaders, [OUTPUT] * values)
    correct = None
    if values:
        correct = True
        for source, target in targets.items():
            start = (source - 1) * size_bytes * (pattern == "incast")
            received = outcome.contents[target, OUTPUT][start : start + size_bytes]
            correct &= received == random.values(source).astype(np.uint8).tobytes()
    operations = outcome.operations
    sends = operations["operation"] == program.first_operations[program.labels.index(_SEND)]
    return session.conclude(
        TrafficRun,
        flows=len(targets),
        data_packets=running.data_packets,
        flow_time_s=time_percentiles_s((operations["end_ps"] - operations["start_ps"])[sends]),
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
