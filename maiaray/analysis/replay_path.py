"""The critical path of a replay: back from the last node, always to the one that let it start."""

from bisect import bisect_right
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.analysis.coarse_path import least_times_ps
from maiaray.analysis.columns import integers
from maiaray.analysis.critical_path import SCHEMA, CriticalPath
from maiaray.analysis.message_times import MessageTimes
from maiaray.analysis.trace_reader import TraceReader

WAITING = "its start time"
"""The operation of a stretch in which the workload had asked for nothing yet."""

_CAUSES = {"host": "control", "recorded": "tensor unit", "marker": "control"}
_NUMBERS = ("chip", "rank", "node", "meeting", "start_ps", "end_ps", "after_rank", "after_node")


def has_replay_path(trace: TraceReader) -> bool:
    """Without operations, nothing says what held up a compute node."""
    if trace.command != "replay" or not trace.has_rows("nodes"):
        return False
    kinds = trace.table("nodes", ["kind"])["kind"].unique().to_pylist()
    return "compute" not in kinds or trace.has_rows("operations")


def replay_path(trace: TraceReader) -> CriticalPath:
    return CriticalPath(
        pa.Table.from_pylist(_ReplayWalk(trace).segments[::-1], SCHEMA), False, True
    )


class _ReplayWalk:
    def __init__(self, trace: TraceReader) -> None:
        self._trace, self._table = trace, trace.table("nodes").combine_chunks()
        self._own = own = {name: integers(self._table[name]) for name in _NUMBERS}
        self._keys = own["rank"] << 32 | own["node"]
        self._by_meeting = np.argsort(own["meeting"], kind="stable")
        self._meetings = own["meeting"][self._by_meeting]
        self._transfers = transfers = MessageTimes(trace)
        self._messages: dict[int, list[int]] = defaultdict(list)
        senders = transfers.source << 32 | integers(transfers.table["occurrence"])
        for message, key in enumerate(senders.tolist()):
            self._messages[key].append(message)
        self._work = trace.table("operations").combine_chunks()
        keys = integers(self._work["chip"]) << 32 | integers(self._work["occurrence"])
        self._work_rows = {key: row for row, key in enumerate(keys.tolist())}
        self.segments: list[dict[str, Any]] = []
        row, now_ps = int(own["end_ps"].argmax()), int(own["end_ps"].max())
        for _ in range(len(self._keys)):
            row, now_ps = self._back_through(row, now_ps)
            if own["after_rank"][row] < 0:
                break
            key = own["after_rank"][row] << 32 | own["after_node"][row]
            before = int(np.searchsorted(self._keys, key))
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
            if kind == "collective":
                now_ps = self._back_through_collective(row, members, last, now_ps)
            self._add_messages(last, int(own["start_ps"][last]), now_ps)
            row = last
        elif kind == "compute":
            self._add(int(own["start_ps"][row]), now_ps, self._busiest(row), row)
        elif kind in ("load", "store"):
            self._add(int(own["start_ps"][row]), now_ps, "link", row, link="host")
        else:
            self._add(int(own["start_ps"][row]), now_ps, _CAUSES[kind], row)
        return row, min(int(own["start_ps"][row]), now_ps)

    def _back_through_collective(self, row: int, members: Any, last: int, now_ps: int) -> int:
        """From message to message, as far as they go. What lies between counts to the links."""
        own, transfers = self._own, self._transfers
        heard: dict[int, list[tuple[int, int]]] = defaultdict(list)
        rows = {int(own["chip"][each]): each for each in members.tolist()}
        for chip, member in rows.items():
            for sent in self._messages.get(chip << 32 | int(own["node"][member]), ()):
                heard[chip].append((int(transfers.end_ps[sent]), sent))
                heard[int(transfers.target[sent])].append((int(transfers.delivered_ps[sent]), sent))
        for times in heard.values():
            times.sort()
        chip, start_ps = int(own["chip"][row]), int(own["start_ps"][last])
        while at := bisect_right(heard[chip], now_ps, key=lambda each: each[0]):
            heard_ps, message = heard[chip].pop(at - 1)
            if heard_ps <= start_ps:
                break
            segments, first = transfers.back_from(message, heard_ps)
            for since_ps, end_ps, cause, sent in ((heard_ps, now_ps, "link", message), *segments):
                link, sender = transfers.link_name(sent), rows.get(int(transfers.source[sent]), row)
                self._add(max(since_ps, start_ps), end_ps, cause, sender, link=link)
            is_late = transfers.addressed_ps[first] > transfers.start_ps[first]
            chip = int((transfers.target if is_late else transfers.source)[first])
            now_ps = max(segments[-1].start_ps, start_ps)
        return now_ps

    def _busiest(self, row: int) -> str:
        key = int(self._own["chip"][row] << 32 | self._own["node"][row])
        (work,) = self._work.slice(self._work_rows[key], 1).to_pylist()
        needs = least_times_ps(work, self._trace.system)
        return max(needs, key=lambda each: needs[each])

    def _add_messages(self, row: int, start_ps: int, end_ps: int) -> None:
        """A single message is split as in any run."""
        own, transfers = self._own, self._transfers
        sent = self._messages.get(int(own["chip"][row] << 32 | own["node"][row]), [])
        link = transfers.link_name(sent[-1]) if sent else None
        if sent and self._table["kind"][row].as_py() == "send":
            for since_ps, until_ps, cause, _ in transfers.back_from(sent[0], end_ps)[0]:
                self._add(max(since_ps, start_ps), until_ps, cause, row, link=link)
                end_ps = min(end_ps, max(since_ps, start_ps))
        self._add(start_ps, end_ps, "link", row, link=link)

    def _add(self, start_ps: int, end_ps: int, cause: str, row: int, **more: Any) -> None:
        if start_ps < end_ps:
            where = {"chip": int(self._own["chip"][row]), "launch": 0}
            where["operation"] = self._table["name"][row].as_py()
            times = {"start_ps": start_ps, "end_ps": end_ps, "cause": cause}
            self.segments.append(times | where | more)
