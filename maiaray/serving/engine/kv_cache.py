"""One data-parallel rank's KV: who holds which blocks, and the prefixes that are kept for others.

A run of tokens that nobody holds stays until its blocks are wanted. The least recently used then
goes to the host's memory, or is forgotten. Runs are let go from the last, so a prefix outlasts
what follows it.
"""

from collections import OrderedDict
from collections.abc import Callable

from maiaray.serving.engine.block_pool import BlockList, BlockPool
from maiaray.serving.workload.prefixes import Chain

Swap = Callable[[list[int], list[int], bool], int]
"""Copies blocks in HBM to or, if false, from those of the host. Gives the time of its end."""


class Run:
    def __init__(self, key: int, numbered: bool) -> None:
        self.key, self.blocks = key, BlockList(numbered)
        self.holders = self.ready_ns = 0
        self.on_host = False


class Lease:
    """A request's blocks: those of runs that it shares, and then its own."""

    def __init__(self, chain: Chain, numbered: bool) -> None:
        self.chain = chain
        self.runs: list[Run] = []
        self.own = BlockList(numbered)
        self.shared_blocks = self.room_tokens = self.hit_tokens = self.restored_tokens = 0
        self.ready_ns = self.settled = self.next_end = 0

    def blocks(self) -> list[int]:
        shared = [block for run in self.runs for block in run.blocks]
        return shared[: self.shared_blocks] + list(self.own)


class KvCache:
    def __init__(
        self, block_tokens: int, blocks: int, host_blocks: int, swap: Swap, numbered: bool
    ) -> None:
        self.block_tokens, self._swap, self._numbered = block_tokens, swap, numbered
        self.hbm, self.host = BlockPool(blocks, numbered), BlockPool(host_blocks, numbered)
        self._advanced = BlockList(numbered)
        """Taken for leases that have yet to `catch_up`."""
        self.runs: dict[int, Run] = {}
        self._idle: OrderedDict[int, Run] = OrderedDict()
        self._spilled: OrderedDict[int, Run] = OrderedDict()
        self.idle_blocks = 0
        self.clear_ns = 0
        """When the last spill has left its blocks."""
        self._stale_blocks = self._stale_run_blocks = 0
        self.was_full = False
        """Until then, more blocks would have changed nothing."""

    def fill_with_stale_runs(self, run_tokens: int) -> None:
        """As after long service, when no block comes free without a spill.

        Nobody asks for these runs again, so they are only a count of the free blocks.
        """
        if self.host.count:
            self._stale_blocks = self.hbm.free
            self._stale_run_blocks = -(-run_tokens // self.block_tokens)

    def matched_tokens(self, chain: Chain) -> int:
        tokens = 0
        for key, end in chain:
            if key not in self.runs:
                break
            tokens = end
        return tokens // self.block_tokens * self.block_tokens

    def lease(self, chain: Chain, tokens: int, spare_blocks: int) -> Lease | None:
        """Room for that many tokens, of which the last is always left to compute."""
        size, hit_blocks, wanted = self.block_tokens, 0, 0
        whole = (tokens + size - 1) // size
        # Where the last block is shared and also computed, both need room.
        most = tokens if whole < self.hbm.count else tokens - 1
        runs: list[Run] = []
        for key, end in chain:
            if end > most or key not in self.runs:
                break
            run = self.runs[key]
            runs.append(run)
            hit_blocks, wanted = min(end, tokens - 1) // size, wanted + _unheld(run)
        if wanted + whole - hit_blocks + spare_blocks > self.hbm.free + self.idle_blocks:
            self.was_full = True
            return None
        lease = Lease(chain, self._numbered)
        lease.runs, lease.shared_blocks = runs, hit_blocks
        lease.hit_tokens, lease.room_tokens = hit_blocks * size, whole * size
        for run in runs:
            self._hold(run)
        self._make_room(whole - hit_blocks + sum([r.blocks.count for r in runs if r.on_host]))
        if runs:
            self._restore(lease)
        self.hbm.take(whole - hit_blocks, lease.own)
        lease.settled = max(len(runs) - 1, 0)
        self.share(lease, lease.hit_tokens)
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        count = (tokens - lease.room_tokens + self.block_tokens - 1) // self.block_tokens
        if count > self.hbm.free + self.idle_blocks:
            self.was_full = True
            return False
        self._make_room(count)
        self.hbm.take(count, lease.own)
        lease.room_tokens += count * self.block_tokens
        return True

    def grow_together(self, count: int) -> bool:
        """A block for each of so many leases, if it cannot matter which gets which, or first."""
        if self._numbered or count > self.hbm.free - self._stale_blocks:
            return False
        self.hbm.take(count, self._advanced)
        return True

    def catch_up(self, lease: Lease, tokens: int) -> None:
        """With what was taken for it by `grow_together`."""
        if tokens > lease.room_tokens:
            count = (tokens - lease.room_tokens + self.block_tokens - 1) // self.block_tokens
            self._advanced.move(0, count, lease.own)
            lease.room_tokens += count * self.block_tokens

    def share(self, lease: Lease, computed: int) -> None:
        """Offer the runs that are complete. Of one that is there already, the copy is dropped."""
        while lease.settled < len(lease.chain):
            key, lease.next_end = lease.chain[lease.settled]
            if lease.next_end > computed:
                return
            count = lease.next_end // self.block_tokens - lease.shared_blocks
            copies = count
            if lease.settled == len(lease.runs):
                if key in self._spilled:
                    self._forget(self._spilled.pop(key))
                if key not in self.runs:
                    run = self.runs[key] = Run(key, self._numbered)
                    lease.own.move(0, count, run.blocks)
                    copies = 0
                run = self.runs[key]
                self._hold(run)
                lease.runs.append(run)
                lease.ready_ns = max(lease.ready_ns, run.ready_ns)
            self.hbm.give(lease.own, copies)
            lease.shared_blocks += count
            lease.settled += 1
        lease.next_end = 1 << 62

    def release(self, lease: Lease) -> None:
        self.hbm.give(lease.own, lease.own.count)
        for run in reversed(lease.runs):
            run.holders -= 1
            if not run.holders:
                self._idle[run.key] = run
                self.idle_blocks += run.blocks.count
        lease.runs = []

    def forget_all(self) -> None:
        for kept in (self._idle, self._spilled):
            while kept:
                self._forget(kept.popitem()[1])
        self.idle_blocks = 0

    def _hold(self, run: Run) -> None:
        if run.on_host:
            del self._spilled[run.key]
        elif self._idle.pop(run.key, None) is not None:
            self.idle_blocks -= run.blocks.count
        run.holders += 1

    def _make_room(self, count: int) -> None:
        if count <= self.hbm.free - self._stale_blocks:
            return
        here: list[int] = []
        there: list[int] = []
        while self._stale_blocks and self.hbm.free - self._stale_blocks < count:
            size = min(self._stale_run_blocks, self._stale_blocks)
            self._stale_blocks -= size
            self.was_full |= not self._stale_blocks
            here += [0] * size
            there += [0] * size
        while self.hbm.free < count:
            run, self.was_full = self._idle.popitem(False)[1], True
            self.idle_blocks -= run.blocks.count
            while self.host.free < run.blocks.count <= self.host.count and self._spilled:
                self._forget(self._spilled.popitem(False)[1])
            if not self.host.count or self.host.free < run.blocks.count:
                self._forget(run)
                continue
            here += run.blocks
            _rehouse(run, self.hbm, self.host)
            there += run.blocks
            self._spilled[run.key] = run
        if here:
            self.clear_ns = self._swap(here, there, True)

    def _restore(self, lease: Lease) -> None:
        restored = [run for run in lease.runs if run.on_host]
        here: list[int] = []
        there: list[int] = []
        for run in restored:
            there += run.blocks
            _rehouse(run, self.host, self.hbm)
            here += run.blocks
        if here:
            ready_ns = self._swap(here, there, False)
            lease.restored_tokens = min(len(here) * self.block_tokens, lease.hit_tokens)
            for run in restored:
                run.ready_ns = ready_ns
        for run in lease.runs:
            lease.ready_ns = max(lease.ready_ns, run.ready_ns)

    def _forget(self, run: Run) -> None:
        (self.host if run.on_host else self.hbm).give(run.blocks, run.blocks.count)
        del self.runs[run.key]


def _rehouse(run: Run, source: BlockPool, target: BlockPool) -> None:
    count, run.on_host = run.blocks.count, not run.on_host
    source.give(run.blocks, count)
    target.take(count, run.blocks)


def _unheld(run: Run) -> int:
    return 0 if run.holders else run.blocks.count
