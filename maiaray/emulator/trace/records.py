"""Flat buffers of integers, which the engines fill and the trace writer drains."""

from array import array

from maiaray.emulator.trace.digest import Digest


class WordBuffer:
    def __init__(self) -> None:
        self.size = 0
        self._words = array("q", bytes(8 * 64))

    def put(self, word: int) -> None:
        if self.size == len(self._words):
            self._words = array("q", bytes(memoryview(self._words)) * 2)
        self._words[self.size] = word
        self.size += 1

    def drain(self) -> bytes:
        drained = bytes(memoryview(self._words)[: self.size])
        self.size = 0
        return drained


class Recorder:
    """What one partition records. trace/words.py names the words of each record."""

    def __init__(self, keeps_instructions: bool, keeps_messages: bool, keeps_packets: bool) -> None:
        self.keeps_instructions = keeps_instructions
        self.keeps_messages = keeps_messages
        self.keeps_packets = keeps_packets
        self.digest = Digest()
        self.instructions = WordBuffer()
        self.operands = WordBuffer()
        self.messages = WordBuffer()
        self.flows = WordBuffer()
        self.packets = WordBuffer()

    def tables(self) -> tuple[WordBuffer, ...]:
        """In the order of `Chunk`'s fields."""
        return self.instructions, self.operands, self.messages, self.flows, self.packets
