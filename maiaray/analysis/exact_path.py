"""The critical path through instructions: back from the last, always to what it waited for."""

from array import array

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis import waits as kinds
from maiaray.analysis.columns import Integers, integers
from maiaray.analysis.critical_path import CAUSES, LAUNCH, SCHEMA, CriticalPath, launch_spans
from maiaray.analysis.message_times import MessageTimes
from maiaray.analysis.trace_reader import TraceReader
from maiaray.analysis.waits import Waits, take_rows

_TENSOR, _VECTOR, _HBM, _ON_CHIP, _CONTROL, _LINK = range(6)
_BY_ENGINE = (_CONTROL, _TENSOR, _VECTOR, _ON_CHIP, _ON_CHIP, _ON_CHIP, _LINK, _LINK)
_WORDS = ("start_ps", "end_ps", "cause", "launch", "row", "message")


def exact_path(trace: TraceReader, waits: Waits) -> CriticalPath:
    walk = _ExactWalk(trace, waits)
    spans = launch_spans(trace, int(waits.end_ps.max()))
    ends_ps = np.array([end for _, end in spans])
    lasts = np.flatnonzero(waits.end_ps == ends_ps[waits.launch])
    # The order of rows depends on the actors, so a tie goes by what does not.
    ids = integers(take_rows(trace, lasts, ["instruction"])["instruction"])
    lasts = lasts[np.lexsort((ids, -waits.chip[lasts]))]
    last_of = dict(zip(waits.launch[lasts].tolist(), lasts.tolist(), strict=True))
    for launch in reversed(range(len(spans))):
        walk.back_from(launch, last_of.get(launch, -1), *spans[launch])
    words = np.array(walk.words).reshape(-1, len(_WORDS))[::-1]
    return CriticalPath(
        _described(trace, dict(zip(_WORDS, words.T, strict=True)), walk.transfers), True
    )


class _ExactWalk:
    def __init__(self, trace: TraceReader, waits: Waits) -> None:
        self._waits, self.transfers, self.words = waits, MessageTimes(trace), array("q")
        self._launch_ps = trace.system.control.launch_ps
        self._sends, self._receives = _ends_of_messages(waits, self.transfers)
        self._message_at = np.full(len(waits.end_ps) * bool(len(self._sends)), -1, np.int32)
        matched = np.flatnonzero((self._sends >= 0) & (self._receives >= 0))
        self._message_at[self._sends[matched]] = self._message_at[self._receives[matched]] = matched

    def back_from(self, launch: int, row: int, first_ps: int, now_ps: int) -> None:
        waits, self._launch = self._waits, launch
        starts, ends, engines = waits.start_ps.data, waits.end_ps.data, waits.engine.data
        befores, previous, followed = waits.before.data, waits.previous.data, waits.followed.data
        last, gap = -1, _CONTROL
        for _ in range(2 * len(starts)):
            if row < 0:
                break
            if now_ps >= ends[row]:
                self._add(ends[row], now_ps, gap, row if last < 0 else last)
                now_ps, gap = ends[row], _CONTROL
                # A queue retires in order, so this may have been done before.
                if starts[row] < now_ps and previous[row] >= 0 and ends[previous[row]] == now_ps:
                    row = previous[row]
                    continue
            if now_ps > starts[row] and engines[row] >= kinds.SEND and self._is_matched(row):
                row, now_ps = self._cross(int(self._message_at[row]), now_ps)
            self._add(starts[row], now_ps, _BY_ENGINE[engines[row]], row)
            # Only a signal from another chip ends a wait and leaves no name.
            gap = _LINK if followed[row] == kinds.BY_QUEUE else _CONTROL
            now_ps, last, row = min(starts[row], now_ps), row, befores[row]
        running_ps = min(first_ps + self._launch_ps, now_ps)
        self._add(running_ps, now_ps, gap, last)
        self._add(first_ps, running_ps, _CONTROL, -1)

    def _is_matched(self, row: int) -> bool:
        return bool(len(self._message_at)) and self._message_at[row] >= 0

    def _cross(self, message: int, now_ps: int) -> tuple[int, int]:
        """Gives the send or receive whose start the message waited for, and that time."""
        transfers = self.transfers
        segments, message = transfers.back_from(message, now_ps)
        now_ps, send, receive = segments[-1].start_ps, self._sends[message], self._receives[message]
        row = receive if transfers.addressed_ps[message] > transfers.start_ps[message] else send
        if row >= 0 and row == receive:
            segments += transfers.control_segments(
                message, min(int(self._waits.start_ps[row]), now_ps), now_ps
            )
        for start_ps, end_ps, cause, sent in segments:
            self._add(start_ps, end_ps, CAUSES.index(cause), self._sends[sent], sent)
        return int(row if row >= 0 else send), segments[-1].start_ps

    def _add(self, start_ps: int, end_ps: int, cause: int, row: int, message: int = -1) -> None:
        if start_ps < end_ps:
            self.words.extend((start_ps, end_ps, cause, self._launch, row, message))


def _ends_of_messages(waits: Waits, transfers: MessageTimes) -> tuple[Integers, Integers]:
    """The rows of each message's send and receive. A channel's n-th send meets its n-th receive."""
    posted = {
        name: integers(waits.posted[name]) for name in waits.posted.column_names if name != "queue"
    }
    names = pc.split_pattern(waits.posted["queue"], " ")
    channels = integers(pc.list_element(names, 1).cast(pa.int64()))
    sending = waits.engine[posted["row"]] == kinds.SEND
    source, target = (
        np.where(sending, posted[a], posted[b]) for a, b in (("chip", "peer"), ("peer", "chip"))
    )
    keys = np.stack([sending, posted["launch"], source, target, channels])
    order = np.lexsort((posted["instruction"], *keys[::-1]))
    opens = np.concatenate([[True], np.diff(keys[:, order]).any(0)])[: len(order)]
    turns = np.arange(len(order)) - np.flatnonzero(opens)[np.cumsum(opens) - 1]
    names = ["launch", "chip", "target", "channel", "turn", "instruction", "row"]
    table = pa.table(
        [*keys[1:, order], turns, posted["instruction"][order], posted["row"][order]], names
    )
    sends, receives = table.filter(sending[order]), table.filter(~sending[order])
    receives = receives.drop_columns("instruction").rename_columns({"row": "receive"})
    own = {name: integers(transfers.table[name]) for name in ("launch", "chip", "instruction")}
    found = pa.table(own | {"message": np.arange(len(transfers.table))})
    pairs = sends.join(receives, names[:5], join_type="left outer")
    found = found.join(pairs, list(own), join_type="left outer").sort_by("message")
    return integers(found["row"]), integers(found["receive"])


def _described(trace: TraceReader, words: dict[str, Integers], transfers: MessageTimes) -> pa.Table:
    """A move's stretch is cut in two where HBM or the host held it up."""
    columns = ["chip", "instruction", "operation", "file", "line", "end_ps", "hbm_ps", "host_ps"]
    named = words["row"] >= 0
    own = take_rows(trace, words["row"].clip(0), [*columns, "cycles"])
    start_ps, end_ps, causes = words["start_ps"], words["end_ps"], words["cause"]
    # A DMA engine counts cycles only when it pauses.
    causes = np.where((causes == _ON_CHIP) & (integers(own["cycles"]) > 0), _CONTROL, causes)
    hbm_ps, host_ps, system = integers(own["hbm_ps"]), integers(own["host_ps"]), trace.system
    # The next move began while this one's last bytes were still on their way.
    unseen_ps = (end_ps < integers(own["end_ps"])) * (
        system.hbm.latency_ps + system.host.latency_ps * (host_ps > 0)
    )
    outer_ps = ((hbm_ps + host_ps - unseen_ps) * (causes == _ON_CHIP)).clip(0, end_ps - start_ps)
    starts_ps = np.stack([start_ps, end_ps - outer_ps], 1).ravel()
    ends_ps = np.stack([end_ps - outer_ps, end_ps], 1).ravel()
    kept = np.flatnonzero(starts_ps < ends_ps)
    causes, at = np.stack([causes, np.where(host_ps > 0, _LINK, _HBM)], 1).ravel()[kept], kept // 2
    links = np.where((causes == _LINK) & (host_ps[at] > 0), "host", None)  # type: ignore[call-overload]
    sent = words["message"][at] >= 0
    links[sent] = list(map(transfers.link_name, words["message"][at][sent].tolist()))
    own = own.take(pa.array(at, mask=~named[at]))
    found = {name: own[name] for name in columns[:5]} | {
        "start_ps": starts_ps[kept],
        "end_ps": ends_ps[kept],
        "cause": pa.array(CAUSES).take(causes),
        "launch": words["launch"][at],
        "operation": own["operation"].fill_null(LAUNCH),
        "link": pa.array(links, pa.string()),
    }
    return pa.table(found).select(SCHEMA.names).cast(SCHEMA)
