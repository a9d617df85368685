"""What the serving engine asks of chips. Costs that were emulated answer it, or the chips do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from maiaray.fabric.faults import Fault
from maiaray.serving.batching import Batcher
from maiaray.serving.cache import Lease
from maiaray.serving.flows import Passage
from maiaray.serving.replica import Stepper
from maiaray.serving.request import Request


class Seat(NamedTuple):
    """An attention group."""

    replica: int
    member: int


class Hardware(Protocol):
    def suffer(self, faults: Sequence[Fault]) -> None:
        """These are in force from now on."""

    def stepper(self, replica: int, groups: Sequence[Batcher]) -> Stepper | None:
        """None if it cannot run."""

    def swap(
        self, seat: Seat, here: list[int], there: list[int], outward: bool
    ) -> tuple[float, float]:
        """Blocks between HBM and the host. Gives nanoseconds and joules."""

    def reaches(self, source: int, target: int) -> bool:
        """Of two replicas that can run."""

    def passage(self, source: Seat, target: Seat, request: Request, lease: Lease) -> Passage:
        """From the request's lease into that one."""
