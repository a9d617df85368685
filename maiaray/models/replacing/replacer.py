"""Offers a stage's calls to users' functions, and notes the shapes that those take."""

from collections.abc import Sequence
from functools import partial

from maiaray.collectives import Group
from maiaray.collectives.recording import UnsuitedError
from maiaray.errors import ProgramError, UserCodeError
from maiaray.kernels.calls import Call, Multiply, Swiglu
from maiaray.lang import Kernel, Tensor, high
from maiaray.models.replacing.cases import Case, CollectiveUse, KernelUse, SramBudget, algorithm_of
from maiaray.models.replacing.files import Replacement


class Replacer:
    def __init__(
        self, kernel: Kernel, replacements: Sequence[Replacement], ranks: range, few_rows: bool
    ) -> None:
        """`ranks` are one tensor-parallel group's. The workspace must be the next to take SRAM."""
        self._own = {each.name: each for each in replacements}
        self._budget = SramBudget(
            kernel.system, kernel.tile.free_bytes, kernel.cluster.free_bytes, few_rows
        )
        self._chips = tuple(kernel.chip_numbers[rank] for rank in ranks)
        self.cases: list[Case] = []
        self.took_gate = False

    def __contains__(self, name: str) -> bool:
        return name in self._own

    def write(self, call: Call) -> None:
        if not self.takes(call):
            call._write_shipped()

    def takes(self, call: Call) -> bool:
        """If so, it has been written."""
        own, draft = self._own.get(call._NAME), call.kernel._draft
        if own is None:
            return False
        before, loop, launches = draft._issued, draft.open_loops[-1], call._space.launches
        answer = own(call)
        if draft.open_loops[-1] is not loop:
            raise UserCodeError(f"{own.where}: `break` and `return` cannot leave a kernel.loop.")
        if answer is NotImplemented:
            if draft._issued > before:
                raise UserCodeError(f"{own.where}: return NotImplemented before writing anything.")
            return False
        if call._space.launches == launches:
            # It pays for its launch at its end, since only now is it known to have written any.
            call._space.launch(*(getattr(call, name) for name in call._OUTPUTS))
        is_widening = isinstance(call, Multiply) and call.name.endswith("gate and up")
        self.took_gate |= is_widening or isinstance(call, Swiglu)
        if own.checked:
            self.cases.append(KernelUse.of(own, self._budget, call))
        return True

    def collective(
        self, group: Group, name: str, source: Tensor, target: Tensor, algorithm: str
    ) -> None:
        """`algorithm` is the shipped one."""
        write = partial(getattr(group, name), algorithm=algorithm)
        if (own := self._own.get(name)) is None:
            write(source, target)
            return
        try:
            write(source, target, algorithm=algorithm_of(own))
        except UnsuitedError:
            write(source, target)
            return
        except ProgramError as error:
            if error.finding.kind == "overflow":
                raise
            raise own.refused(f"among {group.size} chips", str(error)) from error
        if own.checked:
            sizes = (high(source.size), high(target.size))
            self.cases.append(
                CollectiveUse(own, self._budget.system, self._chips, source.dtype, *sizes)
            )
