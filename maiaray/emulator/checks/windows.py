"""Exact questions about strided windows, answered without listing their bytes.

Between its ends a window repeats with its outer stride, so one period speaks for all the rest.
"""

from math import gcd
from operator import attrgetter

_FIRST_BYTE = attrgetter("first_byte")


class ByteWindow:
    """A run of bytes, or `count` copies of `inner` that lie apart from each other."""

    first_byte: int
    end_byte: int
    count: int
    stride_bytes: int
    """0 for a run."""
    inner: "ByteWindow | None"
    """Only its shape counts, not its place."""

    def at(self, first_byte: int) -> "ByteWindow":
        moved = _run(first_byte, self.end_byte - self.first_byte)
        moved.count, moved.stride_bytes, moved.inner = self.count, self.stride_bytes, self.inner
        return moved

    def repeated(self, count: int, stride_bytes: int) -> "ByteWindow":
        span_bytes = self.end_byte - self.first_byte
        whole = _run(self.first_byte, (count - 1) * stride_bytes + span_bytes)
        if self.inner is None and stride_bytes <= span_bytes:
            return whole
        if stride_bytes < span_bytes:
            raise AssertionError("the axes of a window interleave")
        whole.count, whole.stride_bytes, whole.inner = count, stride_bytes, self
        if stride_bytes == self.count * self.stride_bytes:
            whole.count *= self.count
            whole.stride_bytes, whole.inner = self.stride_bytes, self.inner
        return whole

    def copies(self, first_byte: int, end_byte: int, most: int) -> "list[ByteWindow]":
        """The first `most` of those copies of `inner` whose spans reach into a range."""
        inner, stride_bytes = self.inner, self.stride_bytes
        assert inner is not None
        past_bytes = first_byte - self.first_byte - (inner.end_byte - inner.first_byte)
        first = max(past_bytes // stride_bytes + 1, 0)
        end = min((end_byte - 1 - self.first_byte) // stride_bytes + 1, self.count, first + most)
        return [inner.at(self.first_byte + copy * stride_bytes) for copy in range(first, end)]


def _run(first_byte: int, size_bytes: int) -> ByteWindow:
    window = ByteWindow.__new__(ByteWindow)
    window.first_byte, window.end_byte = first_byte, first_byte + size_bytes
    window.count, window.stride_bytes, window.inner = 1, 0, None
    return window


def strided(offset_bytes: int, item_bytes: int, axes: list[tuple[int, int]]) -> ByteWindow:
    """`axes` are pairs of a stride in bytes and a positive count, in any order."""
    window = _run(offset_bytes, item_bytes)
    for stride_bytes, count in sorted(axes):
        if count > 1 and stride_bytes:
            window = window.repeated(count, stride_bytes)
    return window


def intersect(a: ByteWindow, b: ByteWindow) -> bool:
    if a.end_byte <= b.first_byte or b.end_byte <= a.first_byte:
        return False
    if a.stride_bytes < b.stride_bytes:
        return intersect(b, a)
    if a.inner is None:
        return True
    # The first copy may begin outside `b`, so it is no part of the period.
    for copy in a.copies(b.first_byte, b.end_byte, 1 + _period(b, a.stride_bytes)):
        if intersect(copy, b):
            return True
    return False


def first_gap(target: ByteWindow, covers: list[ByteWindow], first_byte: int, end_byte: int) -> int:
    """The first byte of `target` within a range that none of `covers` has, or -1."""
    first_byte, end_byte = max(first_byte, target.first_byte), min(end_byte, target.end_byte)
    if first_byte >= end_byte:
        return -1
    near: list[ByteWindow] = []
    pitch_bytes = target.stride_bytes
    for cover in covers:
        if cover.inner is None and cover.first_byte <= first_byte and end_byte <= cover.end_byte:
            return -1
        if cover.first_byte < end_byte and first_byte < cover.end_byte:
            near.append(cover)
            pitch_bytes = max(pitch_bytes, cover.stride_bytes)
    if not near and first_byte == target.first_byte:
        return first_byte
    near.sort(key=_FIRST_BYTE)
    if pitch_bytes:
        return _gap_by_rows(target, near, first_byte, end_byte, pitch_bytes)
    for cover in near:
        if cover.first_byte <= first_byte:
            first_byte = max(first_byte, cover.end_byte)
    return first_byte if first_byte < end_byte else -1


def _gap_by_rows(
    target: ByteWindow, covers: list[ByteWindow], first_byte: int, end_byte: int, pitch_bytes: int
) -> int:
    """Cut the range into rows, and those into bands in which no cover begins or ends."""
    rows = (end_byte - first_byte - 1) // pitch_bytes + 1
    edges = {0, rows}
    for cover in covers:
        top = (cover.first_byte - first_byte) // pitch_bytes
        bottom = (cover.end_byte - 1 - first_byte) // pitch_bytes
        edges.update((top, top + 1, bottom, bottom + 1))
    active: list[ByteWindow] = []
    entered = 0
    top = 0
    for bottom in sorted(edges):
        if not top < bottom <= rows:
            continue
        low = first_byte + top * pitch_bytes
        while entered < len(covers) and covers[entered].first_byte < low + pitch_bytes:
            active.append(covers[entered])
            entered += 1
        active = [cover for cover in active if cover.end_byte > low]
        period = _period(target, pitch_bytes)
        for cover in active:
            own = _period(cover, pitch_bytes)
            if own > 1 and period < bottom - top:
                period = min(period // gcd(period, own) * own, bottom - top)
        for row in range(top, min(bottom, top + period)):
            low = first_byte + row * pitch_bytes
            high = min(low + pitch_bytes, end_byte)
            parts = _opened(active, low, high, pitch_bytes)
            for part in _opened([target], low, high, pitch_bytes):
                gap = first_gap(part, parts, low, high)
                if gap >= 0:
                    return gap
        top = bottom
    return -1


def _opened(windows: list[ByteWindow], low: int, high: int, pitch_bytes: int) -> list[ByteWindow]:
    """The same bytes within one row, with every stride at most half the pitch."""
    parts: list[ByteWindow] = []
    for window in windows:
        if 2 * window.stride_bytes > pitch_bytes:
            parts += window.copies(low, high, window.count)
        else:
            parts.append(window)
    return parts


def _period(window: ByteWindow, step_bytes: int) -> int:
    """After how many steps a window looks the same again."""
    if window.inner is None or window.stride_bytes == step_bytes:
        return 1
    return window.stride_bytes // gcd(window.stride_bytes, step_bytes)
