"""What every emulating command shares: its chips, its trace, and the common part of its result."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from maiaray.analysis.resources import energy_by_part, utilisation
from maiaray.api.counts import require_count
from maiaray.api.progress import modelled_time
from maiaray.errors import HostError, InputError
from maiaray.fabric.faults import Fault, parse_faults, require_in_job
from maiaray.fabric.ledger import Link
from maiaray.runtime.backends import Where, open_backend
from maiaray.runtime.machines import LostError
from maiaray.runtime.orders import Setup
from maiaray.runtime.placement import Actor
from maiaray.runtime.pod import Pod
from maiaray.runtime.signals import signals_deferred
from maiaray.sim.clock import PS_PER_S
from maiaray.systems import System
from maiaray.systems.wiring import Wiring
from maiaray.trace.words import DETAILS, Detail
from maiaray.trace.writer import TraceWriter

Faults = str | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class Run:
    time_s: float
    """Modelled."""
    wall_s: float
    digest: str
    """Of what happened and when. It does not depend on where the chips ran."""
    run_dir: str
    actors: tuple[Actor, ...]

    def to_json(self) -> dict[str, Any]:
        """The fields, less any arrays, as plain data."""
        hidden = {each.name: None for each in fields(self) if not each.metadata.get("json", True)}
        plain = asdict(replace(self, **hidden))  # type: ignore[arg-type]
        return {name: value for name, value in plain.items() if name not in hidden}


@dataclass(frozen=True, kw_only=True)
class Result(Run):
    """Of launches on one pod."""

    instructions: int
    network_bytes: int
    """Payload that crossed links."""
    retransmits: int
    """Data packets that were sent again."""
    busiest_link: Link | None
    sync_rounds: int
    """Exchanges between the actors."""
    energy_j: float
    energy_by_part_j: dict[str, float]
    power_w: float
    """Of one chip, on average."""
    utilisation: dict[str, float]
    """For each sort of engine or resource, the share of the time that its busiest member worked."""


R = TypeVar("R", bound=Run)


@contextmanager
def quietly() -> Iterator[dict[str, Any]]:
    """The options of a run that leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="maiaray-") as folder:
        yield {"actors": "none", "detail": "summary", "out": folder}


class Session:
    """Checks the common options at once, and starts nothing before `open`."""

    def __init__(
        self,
        command: str,
        where: Where,
        out: str | os.PathLike[str] | None,
        detail: Detail,
        seed: int,
        faults: Faults = (),
        progress: bool = False,
    ) -> None:
        self._faults = [faults] if isinstance(faults, str) else list(faults)
        self._progress = progress
        self._pod: Pod | None = None
        self._started = time.perf_counter()
        if detail not in DETAILS:
            raise InputError(f"--detail takes {', '.join(DETAILS)}, not {detail!r}.")
        self._command, self._where, self._out, self._detail = command, where, out, detail
        self._seed = require_count("--seed", seed, 0, 2**63 - 1)

    @contextmanager
    def open(
        self,
        system: System,
        chips: int | Sequence[int],
        values: bool,
        settings: Mapping[str, object],
        *,
        checked: bool = False,
        stops_at_nan: bool = False,
        kinds: Sequence[System] = (),
        chip_bytes: Sequence[int] = (),
        faults: tuple[Fault, ...] | None = None,
    ) -> Iterator[Pod]:
        """`chips` is a count or their numbers. No chips is a run that launches nothing.

        `faults` are those that the chips feel, if not all.
        """
        wiring = Wiring(system)
        numbers = wiring.choose(chips or 1)
        faults = parse_faults(self._faults, wiring) if faults is None else faults
        require_in_job(faults if chips else (), numbers, wiring)
        where = replace(self._where, chip_bytes=chip_bytes) if chips else Where()
        owners = (0,) * len(numbers)
        setup = Setup(
            system, owners, values, self._detail, self._seed, checked, stops_at_nan, numbers, faults
        )
        setup = replace(setup, kinds=tuple(kinds))
        plan = setup.plan()
        self._kinds = plan.kinds
        with (
            self.record(system, numbers, values, settings, kinds=kinds, link_name=plan.link_name),
            open_backend(setup, where) as backend,
            modelled_time(self._progress) as show,
        ):
            self._pod = Pod(backend, self.trace, plan)
            self._pod.progress = show
            yield self._pod

    @contextmanager
    def record(
        self,
        system: System,
        chips: Sequence[int],
        values: bool,
        settings: Mapping[str, object],
        *,
        kinds: Sequence[System] = (),
        link_name: Callable[[int], str] = str,
    ) -> Iterator[None]:
        """Only the trace, for a run with no pod of its own."""
        common = {"actors": self._where.actors, "detail": self._detail, "seed": self._seed}
        settings = {**settings, **common, "values": values, "faults": self._faults}
        self.trace = TraceWriter(
            self._out, self._command, system, self._detail, settings, chips, link_name, kinds
        )
        try:
            yield
        except BaseException as error:
            if isinstance(error, LostError):
                error.run_dir = str(self.trace.folder)
            self._abandon(refused=self._pod is None and isinstance(error, InputError))
            raise

    def _abandon(self, refused: bool) -> None:
        with signals_deferred():
            with suppress(HostError):
                if self._pod is not None:
                    self.trace.write_table("links", self._pod.ledger().table())
            with suppress(HostError):
                self.trace.discard() if refused else self.trace.close(None)

    def utilisation(self) -> dict[str, float]:
        pod = self._pod
        assert pod is not None
        return utilisation(pod.usages, pod.ledger().busiest(), pod.now_ps / PS_PER_S)

    def conclude(self, kind: type[R], **particular: Any) -> R:
        pod = self._pod
        assert pod is not None
        link, time_s = pod.ledger().busiest(), pod.now_ps / PS_PER_S
        energies = energy_by_part(pod.usages, self._kinds, time_s)
        return self.finish(
            kind,
            time_s=time_s,
            digest=pod.digest,
            instructions=pod.instructions,
            network_bytes=pod.network_bytes,
            retransmits=pod.retransmits,
            busiest_link=link,
            sync_rounds=pod.rounds,
            energy_j=sum(energies.values()),
            energy_by_part_j=energies,
            power_w=sum(energies.values()) / time_s / len(self._kinds) if time_s else 0.0,
            utilisation=utilisation(pod.usages, link, time_s) if time_s else {},
            **particular,
        )

    def finish(self, kind: type[R], **particular: Any) -> R:
        if self._pod is not None:
            try:
                self.trace.write_table("links", self._pod.ledger().table())
            except HostError:
                self.trace.close(None)
                raise
        result = kind(
            wall_s=time.perf_counter() - self._started,
            run_dir=str(self.trace.folder),
            actors=self._pod.actors if self._pod else (),
            **particular,
        )
        self.trace.close(result.to_json())
        return result
