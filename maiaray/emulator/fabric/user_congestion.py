"""Puts a user's congestion control and path choice in the place of the built-in ones."""

import operator
from collections import Counter
from typing import Any

from maiaray.emulator.fabric.congestion import ENTROPIES, Congestion
from maiaray.emulator.fabric.congestion_api import Acknowledgement, FlowFacts, Loss, Scheme
from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.sim.random_hash import scramble
from maiaray.errors import InputError
from maiaray.inputs.user_errors import beside, explained, place_of
from maiaray.systems.schema import Fabric

_LARGEST = 1 << 60


class UserCongestion:
    """Makes each flow's objects."""

    def __init__(self, scheme: Scheme, plan: FabricPlan, seed: int) -> None:
        self._scheme, self._plan, self._seed = scheme, plan, seed
        self._flows: Counter[int] = Counter()

    def __call__(
        self, rank: int, peer: int, switched: bool, priority: int, most_bytes: int, planes: int
    ) -> Congestion:
        plan, fabric = self._plan, self._plan.system.fabric
        chip, other = plan.chips[rank], plan.chips[peer]
        ways = plan.above(chip) if switched else [other]
        line = plan.line(chip, ways[0])
        self._flows[rank] += 1
        flow = FlowFacts(
            *(chip, other, switched, priority, planes),
            bytes_per_s=len(plan.cables(chip, ways)) * line.width * line.link_bytes_per_s,
            packet_bytes=fabric.payload_bytes,
            most_bytes=max(most_bytes, fabric.payload_bytes),
            step_bytes=fabric.window_step_bytes,
            seed=scramble(scramble(self._seed, chip), self._flows[rank]),
        )
        return _UsersCongestion(self._scheme, flow, fabric)


class _UsersCongestion(Congestion):
    def __init__(self, scheme: Scheme, flow: FlowFacts, fabric: Fabric) -> None:
        super().__init__(fabric, flow.most_bytes, flow.planes)
        self._packet_bytes = flow.packet_bytes
        self._control = _made(scheme.control, flow)
        self._paths = _made(scheme.paths if flow.planes else None, flow)
        self._own = [each for each in (self._control, self._paths) if each is not None]
        self._read_window("__init__")

    def lead(self, plane: int) -> int:
        if self._paths is None:
            return super().lead(plane)
        return _whole(self._paths, "lead", plane, -_LARGEST, _LARGEST)

    def entropy(self, plane: int) -> int:
        if self._paths is None:
            return super().entropy(plane)
        return plane * ENTROPIES + _whole(self._paths, "entropy", plane, 0, ENTROPIES - 1)

    def acknowledged(
        self,
        size_bytes: int,
        marked: bool,
        entropy: int,
        round_trip_ps: int,
        in_flight_bytes: int,
        now_ps: int,
    ) -> None:
        super().acknowledged(size_bytes, marked, entropy, round_trip_ps, in_flight_bytes, now_ps)
        path = divmod(entropy, ENTROPIES)
        ack = Acknowledgement(now_ps, size_bytes, in_flight_bytes, *path, marked, round_trip_ps)
        for each in self._own:
            _call(each, "acknowledged", ack)
        self._read_window("acknowledged")

    def timed_out(
        self, size_bytes: int, silent: bool, entropy: int, in_flight_bytes: int, now_ps: int
    ) -> None:
        super().timed_out(size_bytes, silent, entropy, in_flight_bytes, now_ps)
        loss = Loss(now_ps, size_bytes, in_flight_bytes, *divmod(entropy, ENTROPIES), silent)
        for each in self._own:
            _call(each, "timed_out", loss)
        self._read_window("timed_out")

    def _read_window(self, method: str) -> None:
        if self._control is None:
            return
        window: Any = getattr(self._control, "window_bytes", None)
        try:
            self.window_bytes = max(int(min(window, _LARGEST)), self._packet_bytes)
        except (TypeError, ValueError, OverflowError):
            fault = f"leaves window_bytes at {window!r}, which is not a number of bytes"
            raise _wrong(self._control, method, fault) from None


def _made(own: type | None, flow: FlowFacts) -> object:
    try:
        return None if own is None else own(flow)
    except (Exception, SystemExit) as error:
        assert own is not None
        raise _failure(error, own, "__init__") from error


def _call(own: object, method: str, argument: object) -> Any:
    try:
        return getattr(own, method)(argument)
    except (Exception, SystemExit) as error:
        raise _failure(error, type(own), method) from error


def _whole(own: object, method: str, plane: int, least: int, most: int) -> int:
    answer = _call(own, method, plane)
    if hasattr(answer, "__index__") and least <= answer <= most:
        return operator.index(answer)
    bounds = f" from 0 to {most:,}" * (least == 0)
    raise _wrong(own, method, f"returns {answer!r}, not a whole number{bounds}")


def _failure(error: BaseException, own: type, method: str) -> InputError:
    path, line = place_of(own, method)
    return explained(error, beside(path), *filter(None, (path, line)))


def _wrong(own: object, method: str, fault: str) -> InputError:
    path, line = place_of(type(own), method)
    return InputError(f"{path}:{line}: {type(own).__name__}.{method} {fault}.")
