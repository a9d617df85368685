"""Runs a user's function beside the shipped one, with values and the checks, and compares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from maiaray.collectives import Group
from maiaray.emulator.checks.checker import Checker
from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.errors import ProgramError
from maiaray.kernels.calls import Call, PrefillAttention
from maiaray.lang import Kernel
from maiaray.models.replacing.cases import Case, CollectiveUse, KernelUse, TensorForm, algorithm_of
from maiaray.models.replacing.samples import ROWS, CheckInput, Repeating
from maiaray.numerics.formats import Array

_SMALL_ELEMENTS = 1 << 21
_DISTINCT_ELEMENTS = 65_521
_EXACT_IN_BF16 = 256
_MOST_ATTENDING = 2053
"""Tokens of a prefill, whose check takes the square of that."""
_STAND_INS = f"\nLines of {Path(__file__).name} stand for the kernels before and after yours."


@lru_cache(1 << 12)
def check(case: Case) -> None:
    """Raises ProgramError if the function is wrong."""
    try:
        _check_kernel(case) if isinstance(case, KernelUse) else _check_collective(case)
    except ProgramError as error:
        raise case.replacement.refused(_described(case), str(error)) from error


def _check_kernel(case: KernelUse) -> None:
    least, most = case.rows
    if not most:
        return
    if case.kind is PrefillAttention:
        most = min(most, _MOST_ATTENDING)
    counts = sorted({least, min(least + 1, most), (least + most) // 2, most})
    arguments = [{ROWS: count} if least < case.rows[1] else {} for count in counts]
    sample, program = _written(case, case.replacement)
    _require_inputs_kept(sample, program)
    reference = _written(case, case.kind._write_shipped)[0]
    wanted = _run(reference.kernel, reference.loader, arguments[-1], False)
    for count, given in zip(counts, arguments, strict=True):
        for name, got in _run(sample.kernel, sample.loader, given, True).items():
            own, tolerance = name.removeprefix("kept "), case.replacement.tolerance
            _compare(own, got[:count], wanted[name][:count], tolerance)


def _written(case: KernelUse, write: Callable[[Call], object]) -> tuple[CheckInput, Program]:
    sample = CheckInput(case)
    kernel, dma = sample.kernel, sample.kernel.device.dma
    elements = sum(
        math.prod(form.shape) for _, form in case.operands if isinstance(form, TensorForm)
    )
    # A second turn stands for the next layer. It would double the cost of a large case.
    for _ in kernel.loop(2 if elements < _SMALL_ELEMENTS else 1):
        for source, target in sample.arriving:
            dma.copy(source, target)
        write(sample.call)
        for source, target in sample.leaving:
            dma.copy(source, target)
    return sample, kernel.build()


def _require_inputs_kept(sample: CheckInput, program: Program) -> None:
    arrived = {target.name for _, target in sample.arriving}
    for instruction in program.instructions:
        for name in (program.buffers[each.buffer].name for each in instruction.outputs):
            if name in sample.inputs and name not in arrived:
                raise program.sources[instruction.source].error(f"this writes to the input {name}.")
            arrived.discard(name)


def _check_collective(case: CollectiveUse) -> None:
    members, random = len(case.chips), np.random.default_rng(0)
    # Whole numbers whose sums are exact in any order.
    most = max(_EXACT_IN_BF16 // members, 1)
    drawn = random.integers(-most, most + 1, (members, _DISTINCT_ELEMENTS)).astype(np.float32)
    stored = [np.resize(case.dtype.encode(each), case.inputs) for each in drawn]
    results = []
    for algorithm in (algorithm_of(case.replacement), "auto"):
        kernel = Kernel(case.system, chips=case.chips, name=case.replacement.name)
        source = kernel.device.buffer(case.inputs, case.dtype, "source")
        kernel._inputs.stored["source"] = stored
        target = kernel.output("target", case.outputs, case.dtype)
        getattr(Group(kernel), case.replacement.name)(source, target, algorithm=algorithm)
        results.append(_run(kernel, Repeating({}), {}, algorithm != "auto")["target"])
    _compare("target", results[0], results[1], 0)


def _run(
    kernel: Kernel, loader: Repeating, arguments: Mapping[str, int], checked: bool
) -> dict[str, Array]:
    program, chips = kernel.build(), kernel.chips
    setup = Setup(kernel.system, (0,) * chips, True, "summary", checked=checked)
    setup = replace(setup, chips=tuple(kernel.chip_numbers))
    # What is unwritten shows where it is read, or as a wrong value.
    checker = Checker(
        program, kernel.system.chip, chips, [*kernel._inputs.stored, *loader.blocks], ()
    )
    with open_backend(setup, Where()) as backend:
        outcome = Pod(backend, None, setup.plan()).launch(
            [program] * chips,
            arguments,
            [kernel._inputs, loader],
            list(kernel._outputs),
            checker.observe if checked else None,
        )
    if checked and (findings := checker.findings()):
        text = "\n".join(map(str, findings))
        raise ProgramError(text + _STAND_INS * (Path(__file__).name in text))
    return {name: each.collect(outcome.contents, chips) for name, each in kernel._outputs.items()}


def _compare(name: str, got: Array, wanted: Array, tolerance: float) -> None:
    """A value may be off by that share of itself and of its row's root mean square."""
    if np.array_equal(got, wanted):
        return
    allowed = np.abs(wanted)
    allowed += np.sqrt(np.mean(np.square(wanted), -1, keepdims=True))
    allowed *= tolerance
    errors = np.abs(got - wanted)
    if (wrong := ~(errors <= allowed)).any():
        ranked = np.where(wrong, np.nan_to_num(errors, nan=np.inf), -1)
        worst = tuple(map(int, np.unravel_index(ranked.argmax(), ranked.shape)))
        raise ProgramError(
            f"{wrong.sum():,} of the {wrong.size:,} values of `{name}` differ from the shipped "
            f"one's. The worst, at {worst}, is {got[worst]:.4g}, not {wanted[worst]:.4g}."
        )


def _described(case: Case) -> str:
    if isinstance(case, CollectiveUse):
        return f"for {case.inputs:,} {case.dtype} values on each of {len(case.chips)} chips"
    forms = [(name, each) for name, each in case.operands if isinstance(each, TensorForm)]
    listed = (f"{n} {each.dtype}{list(each.shape)}" for n, each in forms if not n.startswith("_"))
    return f"for {', '.join(listed)}"
