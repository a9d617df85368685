"""The trace rows of one period, and their copies for the periods that are skipped."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.trace.words import (
    FLOW_WORDS,
    MESSAGE_WORDS,
    OPERATION_WORDS,
    RecordChunk,
    columns,
)

Table = NDArray[np.int64]
Copier = Callable[[range], bytes]
"""Gives the rows of those periods. The one that was seen is 0."""

OPERATION_ROW = ("chip", "operation", *OPERATION_WORDS)


class Rows(NamedTuple):
    operations: bytes
    """Each is some of an operation's instructions."""
    messages: bytes
    flows: bytes


class Period:
    """The rows of the period that was seen."""

    def __init__(
        self,
        rows: Rows,
        period_ps: int,
        outlines: Mapping[int, Outline],
        leader_of: Mapping[int, int],
        operation_steps: Mapping[tuple[int, int], int],
        identity_steps: Mapping[int, int],
    ) -> None:
        self._rows, self._period_ps = rows, period_ps
        self._outlines, self._operation_steps = outlines, operation_steps
        self._leader_of, self._identity_steps = leader_of, identity_steps

    def repeated(self, periods: int) -> Rows:
        numbers = range(1, periods + 1)
        return Rows(self.operations(periods), self._messages(numbers), self._flows(numbers))

    def chunks(self, periods: int) -> Iterator[RecordChunk]:
        """The same messages and flows, a period at a time."""
        for numbers in (range(n, n + 1) for n in range(1, periods + 1)):
            yield RecordChunk(messages=self._messages(numbers), flows=self._flows(numbers))

    def operations(self, periods: int) -> bytes:
        own = columns(self._rows.operations, OPERATION_ROW)
        steps = self._time_steps(own) | {"operation": self._steps_of(own["chip"], own["operation"])}
        stays = steps["operation"] == 0
        # Where the operation stays the same, one row holds all the periods.
        whole = {
            name: column[stays] + steps[name][stays] * (periods if name == "end_ps" else 1)
            if name in steps
            else column[stays] * (1 if name == "chip" else periods)
            for name, column in own.items()
        }
        moving, steps = ({n: column[~stays] for n, column in each.items()} for each in (own, steps))
        copies = _copier(moving, steps)(range(1, periods + 1))
        return np.stack(list(whole.values()), 1).tobytes() + copies

    @cached_property
    def _messages(self) -> Copier:
        own = columns(self._rows.messages, MESSAGE_WORDS)
        streams = (own["chip"] << 40) + (own["target"] << 20) + own["channel"]
        _, stream, messages = np.unique(streams, return_inverse=True, return_counts=True)
        chips, chip = np.unique(own["chip"], return_inverse=True)
        leaders = [self._leader_of.get(each, each) for each in chips.tolist()]
        identities = np.array([self._identity_steps[each] for each in leaders], np.int64)
        steps = self._time_steps(own) | {
            "sequence": messages[stream],
            "instruction": identities[chip],
            "operation": self._steps_of(np.array(leaders, np.int64)[chip], own["operation"]),
        }
        return _copier(own, steps)

    @cached_property
    def _flows(self) -> Copier:
        own = columns(self._rows.flows, FLOW_WORDS)
        return _copier(own, {"time_ps": np.full_like(own["time_ps"], self._period_ps)})

    def _time_steps(self, own: Mapping[str, Table]) -> dict[str, Table]:
        return {n: self._period_ps * (each > 0) for n, each in own.items() if n.endswith("_ps")}

    def _steps_of(self, chips: Table, operations: Table) -> Table:
        """How far each row's operation goes up in a period."""
        pairs, place = np.unique(chips << 32 | operations, return_inverse=True)
        steps = [
            self._operation_steps[chip, self._outlines[chip].label_of(operation)]
            for chip, operation in (divmod(each, 1 << 32) for each in pairs.tolist())
        ]
        return np.array(steps, np.int64)[place]


def _copier(own: Mapping[str, Table], steps: Mapping[str, Any]) -> Copier:
    first = np.stack(list(own.values()), 1)
    if not len(first):
        return lambda _: b""
    step = np.stack([steps.get(name, 0 * column) for name, column in own.items()], 1)
    return lambda numbers: bytes((first + np.array(numbers)[:, None, None] * step).data)
