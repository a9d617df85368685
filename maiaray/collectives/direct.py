"""Collectives among chips that all have links to each other: every chip sends to every chip.

A chip sends its own part to itself too. Every chip then adds the same terms in the same order,
and all get the same bits.
"""

from collections.abc import Callable

from maiaray.kernels.rows import map_rows
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Kernel, Tensor, Value, ceil_div, high

_TWO_STEP_BYTES = 512 * 1024
"""About where sending less starts to outweigh a second round of latency."""


def all_gather(kernel: Kernel, source: Tensor, target: Tensor) -> None:
    """`target[chip]` becomes that chip's `source`."""
    _exchange(kernel, lambda _: source, lambda chip: target[chip])


def all_reduce(space: Workspace, source: Tensor, target: Tensor) -> None:
    """`target` becomes the sum of every chip's `source`. Neither may have gaps."""
    kernel = space.kernel
    count = high(source.size)
    source, target = source.reshape(count), target.reshape(count)
    if kernel.chips <= 2 or high(source.size_bytes) < _TWO_STEP_BYTES:
        inbox = kernel.device.buffer((kernel.chips, count), source.dtype)
        all_gather(kernel, source, inbox)
        map_rows(space, _add, [inbox[chip] for chip in range(kernel.chips)], [target])
        return
    share = ceil_div(count, kernel.chips)

    def part(tensor: Tensor, chip: Int) -> Tensor:
        return tensor[chip * share : (chip + 1) * share]

    mine = slice(part(source, kernel.rank).shape[0])
    inbox = kernel.device.buffer((kernel.chips, share), source.dtype)
    total = kernel.device.buffer(share, source.dtype)[mine]
    _exchange(kernel, lambda chip: part(source, chip), lambda chip: inbox[chip, mine])
    map_rows(space, _add, [inbox[chip, mine] for chip in range(kernel.chips)], [total])
    _exchange(kernel, lambda _: total, lambda chip: part(target, chip))


def _exchange(
    kernel: Kernel, outgoing: Callable[[Int], Tensor], incoming: Callable[[Int], Tensor]
) -> None:
    network = kernel.device.network
    for distance in kernel.loop(kernel.chips):
        sender = (kernel.rank - distance) % kernel.chips
        receiver = (kernel.rank + distance) % kernel.chips
        network.receive(incoming(sender), sender)
        network.send(outgoing(receiver), receiver)


def _add(first: Value, *others: Value) -> Value:
    return sum(others, first)
