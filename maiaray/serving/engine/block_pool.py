"""The blocks of KV in one memory."""


class BlockPool:
    """Numbered from 0. Only those that were ever taken are listed, so it may be very large."""

    def __init__(self, count: int) -> None:
        self.count = self.free = count
        self.returned: list[int] = []

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise AssertionError(f"{count} blocks were taken, of {self.free}.")
        kept, untouched = max(len(self.returned) - count, 0), self.free - len(self.returned)
        taken = self.returned[kept:]
        del self.returned[kept:]
        for place in range(count - len(taken)):
            taken.append(self.count - untouched + place)
        self.free -= count
        return taken

    def give(self, blocks: list[int]) -> None:
        self.returned.extend(blocks)
        self.free += len(blocks)
