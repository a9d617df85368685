"""What each link has carried. Its two ends count apart, and may be in different partitions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from maiaray.emulator.fabric.network import PacketNetwork
from maiaray.emulator.fabric.plan import FabricPlan, cable_ends
from maiaray.emulator.fabric.switch import KIB_NS
from maiaray.emulator.trace.words import columns
from maiaray.systems.units import PS_PER_S

_WORDS = (
    *("cable", "far_cable", "width", "bytes_per_s", "packets", "sent_bytes", "lost_packets"),
    *("lost_bytes", "pauses", "paused_ps", "most_queued_bytes", "queued_kib_ns", "marks"),
    *("received_bytes", "drops"),
)
"""A port's record. The last two words count incoming traffic."""


@dataclass(frozen=True)
class Link:
    """One direction of a link, or of parallel links that trains spread over."""

    name: str
    utilisation: float
    sent_bytes: int


def port_records(network: PacketNetwork) -> bytes:
    rows = []
    for port in network.ports.values():
        if port.loops_back:
            continue
        link = (port.cable, port.far_cable, port.width, port.width * port.link_bytes_per_s)
        sent = (port.packets, port.sent_bytes, port.lost_packets, port.lost_bytes)
        queued, drops = (0, 0, 0), 0
        if queue := port.queue:
            waited_kib_ns = queue.waited_kib_ns + queue.waited_byte_ps // KIB_NS
            queued = (queue.most_bytes, waited_kib_ns, queue.marks)
            drops = queue.drops
        rows.append(
            (*link, *sent, port.pauses, port.paused_ps, *queued, port.received_bytes, drops)
        )
    return np.array(rows, np.int64).tobytes()


class LinkCounters:
    def __init__(self, plan: FabricPlan, records: Iterable[bytes], time_ps: int) -> None:
        self._plan = plan
        ports = columns(b"".join(records), _WORDS)
        order = np.argsort(ports["cable"])
        used = order[ports["packets"][order] > 0]
        self._links: dict[str, Any] = {name: column[used] for name, column in ports.items()}
        links = self._links
        # The far port does not exist if nothing ever arrived there.
        far = order[np.searchsorted(ports["cable"][order], links["far_cable"]) % max(len(order), 1)]
        for name in ("received_bytes", "drops"):
            links[name] = ports[name][far] * (ports["cable"][far] == links["far_cable"])
        time_ps = max(time_ps, 1)
        links["utilisation"] = links["sent_bytes"] / links["bytes_per_s"] * (PS_PER_S / time_ps)
        links["mean_queued_bytes"] = links["queued_kib_ns"] * (KIB_NS / time_ps)

    def busiest(self) -> Link | None:
        links = self._links
        if not len(links["cable"]):
            return None
        top = links["utilisation"].argmax()
        name = self._plan.link_name(int(links["cable"][top]))
        return Link(name, float(links["utilisation"][top]), int(links["sent_bytes"][top]))

    def table(self) -> dict[str, Any]:
        plan, cables = self._plan, self._links["cable"].tolist()
        ends = list(map(cable_ends, cables))
        names = {node: plan.node_name(node) for node in {n for each in ends for n in each[:2]}}
        return self._links | {
            "link": [plan.link_name(cable) for cable in cables],
            "from_node": [names[each[0]] for each in ends],
            "to_node": [names[each[1]] for each in ends],
        }
