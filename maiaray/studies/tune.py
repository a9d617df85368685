"""A search over a kernel's parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import pyarrow as pa

from maiaray.api.files.kernel import read_tuning
from maiaray.api.options.commands import TuneOptions
from maiaray.api.options.conversions import literal, plain, system_of
from maiaray.api.options.shared import File
from maiaray.api.run import KernelRun, run
from maiaray.api.session.hosts import emulating
from maiaray.api.session.progress import progress_bar
from maiaray.api.session.session import RunResult, Session, digest_of
from maiaray.emulator.fabric.faults import parse_faults
from maiaray.emulator.runtime.tasks import parallel_tasks
from maiaray.errors import InputError, ProgramError
from maiaray.inputs.user_code import find_file
from maiaray.studies.axes import axes_of
from maiaray.studies.hill_climbing import HillClimber
from maiaray.systems import System
from maiaray.systems.units import format_seconds
from maiaray.systems.wiring import Wiring

_COLUMNS = pa.schema(
    {"arguments": pa.string(), "time_s": pa.float64(), "peak_share": pa.float64()}
    | {"correct": pa.bool_(), "discarded": pa.string(), "reason": pa.string()}
)


@dataclass(frozen=True, kw_only=True)
class TuningTrial:
    arguments: dict[str, Any]
    time_s: float | None = None
    peak_share: float | None = None
    correct: bool | None = None
    """None if the kernel gives no reference."""
    discarded: str | None = None
    """The kind of its finding, or `refused` for arguments that the kernel does not take."""
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tuning(RunResult):
    finding: str
    best: TuningTrial
    trials: tuple[TuningTrial, ...]
    """The first is where the search began."""
    candidates: int


@emulating("tune")
def tune(
    kernel: File, arguments: Mapping[str, object] | None = None, **options: Unpack[TuneOptions]
) -> Tuning:
    """Find the quickest sound setting of the parameters that a kernel's file lists in `TUNED`."""
    session = Session("tune", options)
    trials, seed, path = options["trials"], session.seed, find_file(Path(kernel))
    system, given = system_of(options), dict(arguments or {})
    parse_faults(session.faults, Wiring(system))
    declared, timed, defaults = read_tuning(Path(kernel))
    spelt = {
        k: [literal(v) if isinstance(v, str) else v for v in own]
        for k, own in axes_of(options["over"]).items()
    }
    axes = axes_of(declared) | spelt
    if not axes:
        raise InputError(
            f'{kernel} has nothing to tune. Give it TUNED = {{"depth": (1, 2)}}, or use --over.'
        )
    for name in [*axes, *timed]:
        if name not in defaults:
            raise InputError(
                f"build() in {kernel} has no argument {name!r}. "
                f"It has {', '.join(defaults) or 'none'}."
            )
    start = {
        name: given.pop(name, defaults[name] if defaults[name] in own else own[0])
        for name, own in axes.items()
    }
    timed = {name: given.pop(name, value) for name, value in timed.items()}
    trial = _TrialRunner(
        path.absolute(),
        path.read_bytes(),
        given,
        timed,
        system,
        session.faults,
        seed,
        session.fast_forward,
    )
    climber, attempts = HillClimber(axes, start, trials, seed), list[TuningTrial]()
    settings = {"kernel": kernel, "arguments": given | timed, "over": axes}
    with (
        session.record(system, (), True, settings),
        progress_bar("Tuning", min(trials, climber.size), options["progress"]) as advance,
        parallel_tasks(trial, session.where) as tasks,
    ):
        while wave := climber.next_wave():
            found = tasks.in_order(wave, advance)
            attempts += found
            rows = [vars(each) | {"arguments": repr(each.arguments)} for each in attempts]
            session.trace.write_whole("tune", pa.Table.from_pylist(rows, _COLUMNS))
            climber.learn([math.inf if each.discarded else each.time_s or 0 for each in found])
        if not (sound := [each for each in attempts if not each.discarded]):
            refused = all(each.discarded == "refused" for each in attempts)
            raise (InputError if refused else ProgramError)(
                f"All {len(attempts):,} trials were discarded. The first: {attempts[0].reason}"
            )
    best = min(sound, key=lambda each: each.time_s or 0)
    return session.finish(
        Tuning,
        time_s=best.time_s,
        digest=digest_of([(each.arguments, each.time_s) for each in attempts]),
        finding=_finding(best, attempts[0]),
        best=best,
        trials=tuple(attempts),
        candidates=climber.size,
    )


@dataclass(frozen=True)
class _TrialRunner:
    path: Path
    source: bytes
    """For a machine that does not have the file."""
    fixed: Mapping[str, object]
    timed: Mapping[str, object]
    system: System
    faults: list[str]
    seed: int
    fast_forward: bool

    def __call__(self, chosen: dict[str, object]) -> TuningTrial:
        """With arguments for timing, a second and smaller run shows whether it is right."""
        shown = {name: plain(each) for name, each in chosen.items()}
        results = []
        for more in [self.timed, *[{}] * bool(self.timed)]:
            try:
                results.append(self._run({**self.fixed, **more, **chosen}, values=not more))
            except InputError as error:
                return TuningTrial(arguments=shown, discarded="refused", reason=str(error))
            for finding in results[-1].findings:
                return TuningTrial(arguments=shown, discarded=finding.kind, reason=finding.message)
        timed = results[0]
        share = timed.flops_per_s / timed.peak_flops_per_s if timed.flops_per_s else None
        return TuningTrial(
            arguments=shown, time_s=timed.time_s, peak_share=share, correct=results[-1].correct
        )

    def _run(self, arguments: dict[str, object], values: bool) -> KernelRun:
        with TemporaryDirectory() as scratch:
            path = self.path
            if not (path.is_file() and path.read_bytes() == self.source):
                (path := Path(scratch, path.name)).write_bytes(self.source)
            result: KernelRun = run(
                path,
                arguments,
                values=values,
                checks=values,
                system=self.system,
                faults=self.faults,
                seed=self.seed,
                fast_forward=self.fast_forward,
                detail="summary",
                out=Path(scratch, "run"),
            )
        return result


def _finding(best: TuningTrial, first: TuningTrial) -> str:
    setting = ", ".join(f"{name}={value}" for name, value in best.arguments.items())
    sentence = f"The best is {setting}: {format_seconds(best.time_s or 0)}"
    if best.peak_share:
        sentence += f", {best.peak_share:.1%} of peak"
    if first.time_s and best.time_s and best is not first:
        sentence += f", {first.time_s / best.time_s:.3g} times as quick as where it began"
    unchecked = " The kernel gives no reference, so its values were not checked."
    return f"{sentence}.{unchecked * (best.correct is None)}"
