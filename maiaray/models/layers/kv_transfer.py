"""KV on its way from the pool that prefills to the pool that decodes.

A table on each side lists the messages. A sender gathers each from its pages as soon as that
layer has written them, and the receiver scatters it into its own.
"""

from collections.abc import Iterable
from typing import NamedTuple

from maiaray.lang import Int, Kernel, Tensor, high, int32
from maiaray.models.layers.context import KV_CHANNEL, LayerContext, MicroBatch
from maiaray.models.layers.resident import Resident
from maiaray.models.layers.step import Traffic

MESSAGES, HANDED_SLOTS, FIRST_MESSAGES = "KV messages", "KV slots", "first KV messages"
SEND, RECEIVE, STORE = "KV send", "KV receive", "KV store"
"""Operations."""


class Message(NamedTuple):
    """A row of the table. Heads count the chip's own."""

    peer: Int
    layer: Int
    first_head: Int
    heads: Int
    tokens: Int
    first_slot: Int
    """In the list of slots."""
    first_entry: Int
    """In the box, where every message has a place of its own."""


class _Post:
    def __init__(self, kernel: Kernel, resident: Resident, traffic: Traffic, layers: int) -> None:
        device, self._slots = kernel.device, resident.slots
        self._kernel, self._traffic, self._layers = kernel, traffic, layers
        self._table = device.buffer(
            (traffic.messages, len(Message._fields)), int32, MESSAGES, control=True
        )
        self._handed = device.buffer(traffic.slots, int32, HANDED_SLOTS)
        shape = (traffic.entries, *map(high, resident.slots.shape[2:]))
        self._box = device.buffer(shape, resident.slots.dtype, "KV box", manual=True)
        self.ready = device.semaphore("KV in the box")
        self.network = device.network[KV_CHANNEL]

    def open(self, number: Int) -> tuple[Message, Tensor, Tensor, Tensor]:
        """A message, with the cache's slots for its heads, its own slots, and its place."""
        kernel, heads = self._kernel, high(self._slots.shape[1])
        limits = (
            kernel.chips - 1,
            self._layers - 1,
            heads,
            heads,
            *[self._traffic.slots] * 2,
            self._traffic.entries,
        )
        message = Message(
            *(kernel.load(self._table[number, at], 0, most) for at, most in enumerate(limits))
        )
        table = self._slots[:, message.first_head :][:, : message.heads]
        slots = self._handed[message.first_slot :][: message.tokens]
        place = self._box[message.first_entry :][: message.tokens * message.heads]
        return message, table, slots, place.reshape(message.tokens, message.heads, *place.shape[1:])

    def send(self, number: Int) -> None:
        message, table, slots, place = self.open(number)
        self._kernel.device.dma.gather(table, slots, place, signal=self.ready)
        self.network.send(place, message.peer, wait=self.ready)

    def each_message(self) -> Iterable[Int]:
        kernel = self._kernel
        count = kernel.device.buffer(1, int32, FIRST_MESSAGES, control=True)
        return kernel.loop(kernel.load(count[0], 0, self._traffic.messages))


class Sender:
    def __init__(self, stage: LayerContext) -> None:
        self._stage, handed = stage, stage.step.handed
        self._post = _Post(stage.kernel, stage.resident, handed, stage.config.layers)
        self._firsts = stage.table(FIRST_MESSAGES, len(stage.shape.sparse) + 1, control=True)

    def send(self, lane: MicroBatch, layer: Int) -> None:
        stage, post, kernel = self._stage, self._post, self._stage.kernel
        with stage.operation(SEND, lane, layer):
            edges = (self._firsts[lane.micro, at] for at in (layer, layer + 1))
            first, end = (kernel.load(each, 0, stage.step.handed.messages) for each in edges)
            for number in kernel.loop(end - first):
                post.send(first + number)


def write_sender(kernel: Kernel, resident: Resident, traffic: Traffic, layers: int) -> None:
    """For KV that is all there already."""
    post = _Post(kernel, resident, traffic, layers)
    with kernel.operation(SEND):
        for number in post.each_message():
            post.send(number)


def write_receiver(kernel: Kernel, resident: Resident, traffic: Traffic, layers: int) -> None:
    post = _Post(kernel, resident, traffic, layers)
    for number in post.each_message():
        message, table, slots, place = post.open(number)
        with kernel.operation(RECEIVE, message.layer):
            post.network.receive(place, message.peer, signal=post.ready)
        with kernel.operation(STORE, message.layer):
            kernel.device.dma.scatter(place, slots, table, wait=post.ready)
