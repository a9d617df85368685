"""The critical path of a replay: back from the last node, always to the one that let it start."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import integers
from maiaray.analysis.paths import SCHEMA, CriticalPath
from maiaray.analysis.traces import Trace
from maiaray.analysis.transfers import Transfers
from maiaray.systems.units import PS_PER_S

WAITING = "its start time"
"""The operation of a stretch in which the workload had asked for nothing yet."""

_CAUSES = {"host": "control", "recorded": "tensor unit", "marker": "control"}
_NUMBERS = ("chip", "rank", "node", "meeting", "start_ps", "end_ps", "after_rank", "after_node")


def replay_path(trace: Trace) -> CriticalPath:
    return CriticalPath(pa.Table.from_pylist(_Walk(trace).segments[::-1], SCHEMA), False, True)


class _Walk:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._table = trace, trace.table("nodes").combine_chunks()
        self._own = own = {name: integers(self._table[name]) for name in _NUMBERS}
        self._keys = own["rank"] << 32 | own["node"]
        self._by_meeting = np.argsort(own["meeting"], kind="stable")
        self._meetings = own["meeting"][self._by_meeting]
        self._transfers = transfers = Transfers(trace)
        self._messages: dict[int, list[int]] = defaultdict(list)
        senders = transfers.source << 32 | integers(transfers.table["occurrence"])
        for message, key in enumerate(senders.tolist()):
            self._messages[key].append(message)
        work = trace.table("operations", ["chip", "occurrence", "tensor_cycles"])
        keys = integers(work["chip"]) << 32 | integers(work["occurrence"])
        self._cycles = dict(zip(keys.tolist(), work["tensor_cycles"].to_pylist(), strict=True))
        self.segments: list[dict[str, Any]] = []
        row, now_ps = int(own["end_ps"].argmax()), int(own["end_ps"].max())
        for _ in range(len(self._keys)):
            row, now_ps = self._back_through(row, now_ps)
            if own["after_rank"][row] < 0:
                break
            before = self._row_of(own["after_rank"][row], own["after_node"][row])
            # Only a trigger's signal lies between the two.
            self._add(int(own["end_ps"][before]), now_ps, "link", row)
            row, now_ps = before, min(int(own["end_ps"][before]), now_ps)
        self._add(0, now_ps, "control", row, operation=WAITING)

    def _back_through(self, row: int, now_ps: int) -> tuple[int, int]:
        """Gives the node whose start this one's end waited for, and that time."""
        own, kind = self._own, self._table["kind"][row].as_py()
        if own["meeting"][row] >= 0:
            span = np.searchsorted(self._meetings, own["meeting"][row] + np.arange(2))
            members = self._by_meeting[slice(*span)]
            if kind == "send":
                members = np.array([row])
            began = members[own["start_ps"][members] <= now_ps]
            last = int(began[own["start_ps"][began].argmax()]) if len(began) else row
            if kind == "receive" and own["start_ps"][last] == own["start_ps"][members].min():
                last = int(next((each for each in members if each != row), row))
            self._add_messages(last, int(own["start_ps"][last]), now_ps)
            row = last
        elif kind == "compute":
            system, start_ps = self._trace.system, int(own["start_ps"][row])
            cycles = self._cycles.get(int(own["chip"][row] << 32 | own["node"][row]), 0)
            needed_ps = cycles * PS_PER_S // (system.chip.tiles * system.clock.compute_hz)
            cause = "tensor unit" if 1.25 * needed_ps >= now_ps - start_ps else "HBM"
            self._add(start_ps, now_ps, cause, row)
        elif kind in ("load", "store"):
            self._add(int(own["start_ps"][row]), now_ps, "link", row, link="host")
        else:
            self._add(int(own["start_ps"][row]), now_ps, _CAUSES[kind], row)
        return row, min(int(own["start_ps"][row]), now_ps)

    def _add_messages(self, row: int, start_ps: int, end_ps: int) -> None:
        """A single message is split as in any run. A collective counts as time on the links."""
        own, transfers = self._own, self._transfers
        sent = self._messages.get(int(own["chip"][row] << 32 | own["node"][row]), [])
        link = transfers.link_names(np.array(sent[-1:]))[0] if sent else None
        if sent and self._table["kind"][row].as_py() == "send":
            for leg in transfers.back_from(sent[0], end_ps)[0]:
                self._add(max(leg.start_ps, start_ps), leg.end_ps, leg.cause, row, link=link)
                end_ps = min(end_ps, max(leg.start_ps, start_ps))
        self._add(start_ps, end_ps, "link", row, link=link)

    def _row_of(self, rank: int, node: int) -> int:
        return int(np.searchsorted(self._keys, rank << 32 | node))

    def _add(self, start_ps: int, end_ps: int, cause: str, row: int, **more: Any) -> None:
        if start_ps < end_ps:
            where = {"chip": int(self._own["chip"][row]), "launch": 0}
            where["operation"] = self._table["name"][row].as_py()
            times = {"start_ps": start_ps, "end_ps": end_ps, "cause": cause}
            self.segments.append(times | where | more)
