"""How much a flow may have in flight, and which paths it takes."""

from array import array

from maiaray.systems.schema import Fabric

ENTROPIES = 1 << 16
_ENTROPIES = ENTROPIES
_KEPT = 8
"""How many unmarked entropies each plane keeps. In its words they precede the counts below."""
_SENT, _FRESH, _TAKEN, _GIVEN, _WORDS = range(_KEPT, _KEPT + 5)


class Congestion:
    """A window that shrinks by half of what is marked, and entropies reused if unmarked."""

    def __init__(self, fabric: Fabric, most_bytes: int, planes: int) -> None:
        """`planes` is 0 if the flow's packets have no choice of path."""
        self.least_bytes = fabric.payload_bytes
        self.most_bytes = max(most_bytes, fabric.payload_bytes)
        self.step_bytes = fabric.window_step_bytes
        self.window_bytes = self.most_bytes
        self.regain_bytes = 0
        """Slow start: after a timeout, the window doubles each round trip up to this size."""
        self.credit = 0.0
        self.planes = planes
        self.sent = 0
        if planes:
            self.words = array("q", bytes(8 * planes * _WORDS))

    def lead(self, plane: int) -> int:
        """Positive if a plane has had more than its share of the packets."""
        if not self.planes:
            return 0
        return int(self.words[plane * _WORDS + _SENT] * self.planes - self.sent)

    def entropy(self, plane: int) -> int:
        """For the next packet on a plane. Its upper bits name the plane."""
        if not self.planes:
            return 0
        at = plane * _WORDS
        self.sent += 1
        self.words[at + _SENT] += 1
        if self.words[at + _TAKEN] < self.words[at + _GIVEN]:
            self.words[at + _TAKEN] += 1
            return self.words[at + (self.words[at + _TAKEN] - 1) % _KEPT]
        self.words[at + _FRESH] += 1
        return plane * _ENTROPIES + self.words[at + _FRESH] % _ENTROPIES

    def acknowledged(
        self,
        size_bytes: int,
        marked: bool,
        entropy: int,
        round_trip_ps: int,
        in_flight_bytes: int,
        now_ps: int,
    ) -> None:
        """The last three arguments, here and in `timed_out`, are only for users' schemes."""
        if marked:
            self.regain_bytes = 0
            self._resize(-(size_bytes // 2))
            return
        if self.window_bytes < self.regain_bytes:
            self._resize(size_bytes)
        elif self.window_bytes < self.most_bytes:
            self.credit += 1.0 * self.step_bytes * size_bytes / self.window_bytes
            gained_bytes = int(self.credit)
            self.credit -= gained_bytes
            self._resize(gained_bytes)
        if self.planes:
            at = entropy // _ENTROPIES * _WORDS
            given = self.words[at + _GIVEN] = self.words[at + _GIVEN] + 1
            self.words[at + (given - 1) % _KEPT] = entropy
            self.words[at + _TAKEN] = max(self.words[at + _TAKEN], given - _KEPT)

    def timed_out(
        self, size_bytes: int, silent: bool, entropy: int, in_flight_bytes: int, now_ps: int
    ) -> None:
        """`silent`: nothing has been acknowledged since the packet was sent."""
        if silent:
            self.regain_bytes = max(self.regain_bytes, self.window_bytes // 2)
        self._resize(-self.window_bytes if silent else -size_bytes)

    def _resize(self, change_bytes: int) -> None:
        self.window_bytes = min(
            max(self.window_bytes + change_bytes, self.least_bytes), self.most_bytes
        )
