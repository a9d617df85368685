"""Packets, the only thing that passes from chip to chip."""

ADDRESS, DATA, ACKNOWLEDGEMENT = range(3)


class Packet:
    def __init__(
        self,
        kind: int,
        source: int,
        target: int,
        serial: int,
        arrival_ps: int,
        message: int,
        offset_bytes: int,
        size_bytes: int,
        payload: bytes | None,
    ) -> None:
        self.kind = kind
        self.source = source
        self.target = target
        self.serial = serial
        """Counts the source's packets, to order arrivals."""
        self.arrival_ps = arrival_ps
        self.message = message
        """The channel, plus the number of channels times the messages before this one on it."""
        self.offset_bytes = offset_bytes
        self.size_bytes = size_bytes
        """Of the payload; in an address, of the receive."""
        self.payload = payload
        """None in a run without values."""

    def fields(self) -> tuple[int, int, int, int, int, int, int, int, bytes | None]:
        """As on the wire, in the constructor's order."""
        return (
            self.kind,
            self.source,
            self.target,
            self.serial,
            self.arrival_ps,
            self.message,
            self.offset_bytes,
            self.size_bytes,
            self.payload,
        )
