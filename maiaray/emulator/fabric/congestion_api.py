"""The classes from which users derive their own congestion control and path choice."""

from typing import NamedTuple


class FlowFacts(NamedTuple):
    """One chip's packets of one priority to one peer, over direct links or through switches."""

    chip: int
    peer: int
    switched: bool
    priority: int
    planes: int
    """Among which its packets choose; 0 on direct links, and where they travel in trains."""
    bytes_per_s: int
    """Of all the links by which it can leave."""
    packet_bytes: int
    most_bytes: int
    """The built-in control's first and largest window."""
    step_bytes: int
    """`fabric.window_step`."""
    seed: int
    """Follows from the run's, and differs from flow to flow."""


class Acknowledgement(NamedTuple):
    """Of one packet, or one train."""

    now_ps: int
    size_bytes: int
    in_flight_bytes: int
    """Not counting the acknowledged bytes."""
    plane: int
    entropy: int
    marked: bool
    round_trip_ps: int


class Loss(NamedTuple):
    """A packet whose time has run out. It will be sent again."""

    now_ps: int
    size_bytes: int
    in_flight_bytes: int
    plane: int
    entropy: int
    silent: bool
    """Nothing on this flow has been acknowledged since it left."""


class CongestionControl:
    """A flow sends while less than `window_bytes` is in flight. This one keeps that fixed."""

    def __init__(self, flow: FlowFacts) -> None:
        self.flow = flow
        self.window_bytes: float = flow.most_bytes

    def acknowledged(self, ack: Acknowledgement) -> None:
        """May change the window."""

    def timed_out(self, loss: Loss) -> None:
        """May change the window."""


class PathChoice:
    """Switches choose among equal ports by a hash of a packet's ends and its entropy."""

    def __init__(self, flow: FlowFacts) -> None:
        self.flow = flow

    def lead(self, plane: int) -> int:
        """A port on this plane is free. Above 0, other flows that lead by less go first."""
        return 0

    def entropy(self, plane: int) -> int:
        """From 0 to 65,535, for a packet that leaves on this plane."""
        return 0

    def acknowledged(self, ack: Acknowledgement) -> None:
        """Its path was as good as its mark and its round trip say."""

    def timed_out(self, loss: Loss) -> None:
        """Its path may be broken."""


class Scheme(NamedTuple):
    """A user's classes. The built-in one stands in for either."""

    control: type[CongestionControl] | None
    paths: type[PathChoice] | None
