"""What every engine's queue shares. Each call adds one instruction in every unit."""

from collections.abc import Sequence
from typing import TypedDict, TypeVar, Unpack

from maiaray.emulator.isa.expr import Int, maximum, minimum
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Instruction, Opcode, Queue, Requirement, Signal, Wait
from maiaray.lang.argument_checks import fixed, refuse, require_known, whole
from maiaray.lang.draft import Draft
from maiaray.lang.storage import Condition, Semaphore
from maiaray.lang.tensor import Tensor

Conditions = Semaphore | Condition | Sequence[Semaphore | Condition] | None
_Kind = TypeVar("_Kind", Wait, Signal)


class SyncOptions(TypedDict, total=False):
    """Every instruction takes up to two waits and two signals, beside those that are inferred."""

    wait: Conditions
    signal: Conditions


OPTION_NAMES = SyncOptions.__optional_keys__


class EngineQueue:
    def __init__(self, draft: Draft, queue: Queue) -> None:
        self._draft = draft
        self._queue = queue

    def sync(
        self,
        *,
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
        **options: Unpack[SyncOptions],
    ) -> None:
        """Only wait and signal, after everything earlier in this queue.

        Waits are inferred as if it used the tensors in `reads` and `writes`.
        """
        if not isinstance(reads, Sequence) or not isinstance(writes, Sequence):
            refuse("`reads` and `writes` are lists of tensors.")
        self._own(*reads, *writes)
        claims = [(each, False) for each in reads] + [(each, True) for each in writes]
        self._issue(Opcode.SYNC, [], [], (), (), options, claims=claims)

    def _issue(
        self,
        opcode: Opcode,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        arguments: Sequence[Int],
        requirements: tuple[Requirement, ...],
        options: SyncOptions,
        reads_outputs: bool = False,
        priority: int = 0,
        claims: Sequence[tuple[Tensor, bool]] = (),
    ) -> None:
        require_known(options, OPTION_NAMES)
        draft, level = self._draft, self._queue.level
        waits, awaitable = self._conditions(options.get("wait"), Wait)
        signals, signallable = self._conditions(options.get("signal"), Signal)
        instruction = Instruction(
            opcode,
            self._queue,
            waits,
            signals,
            tuple(map(Tensor._operand, inputs)),
            tuple(map(Tensor._operand, outputs)),
            tuple(map(whole, arguments)),
            requirements + awaitable + signallable + _unless_empty((*inputs, *outputs)),
            occurrence=draft.occurrence,
            priority=fixed(priority, "a priority"),
        )
        touched = []
        for tensors, reads, writes in ((inputs, True, False), (outputs, reads_outputs, True)):
            for tensor in tensors:
                if tensor._manual:
                    draft.follow(tensor._block, level)
                else:
                    touched.append((tensor._block, reads, writes, min(tensor._scope, level)))
        for tensor, writes in claims:
            if not tensor._manual:
                touched.append((tensor._block, not writes, writes, min(tensor._scope, level)))
        draft.issue(instruction, touched)

    def _conditions(
        self, given: Conditions, kind: type[_Kind]
    ) -> tuple[tuple[_Kind, ...], tuple[Requirement, ...]]:
        if given is None:
            return (), ()
        conditions: tuple[_Kind, ...] = ()
        requirements: tuple[Requirement, ...] = ()
        for each in given if isinstance(given, Sequence) else [given]:
            if each is None:
                continue
            condition = each
            if isinstance(each, Semaphore):
                condition = each.take() if kind is Wait else each.give()
            if not isinstance(condition, Condition) or not isinstance(condition._condition, kind):
                forms = "take() or reach()" if kind is Wait else "give()"
                refuse(f"a {kind.__name__.lower()} is a semaphore, or its {forms}.")
            if condition._draft is not self._draft:
                refuse("this semaphore belongs to another kernel.")
            conditions += (condition._condition,)
            requirements += condition._requirements
        return conditions, requirements

    def _own(self, *tensors: object, neighbours: bool = False) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                refuse(f"an operand is a tensor, not {type(tensor).__name__}.")
            if tensor._draft is not self._draft:
                refuse(f"{tensor.name} belongs to another kernel.")
            level = tensor._block.storage.level
            if tensor._scope < level <= self._queue.level and not (
                neighbours and (level, tensor._scope) == (Level.TILE, Level.CLUSTER)
            ):
                refuse(f"the {self._queue.name} cannot reach {tensor.name} in another unit.")


def _unless_empty(tensors: Sequence[Tensor]) -> tuple[Requirement, ...]:
    """An instruction with an empty operand touches nothing, so its windows may lie anywhere."""
    requirements = [each for tensor in tensors for each in tensor._requirements]
    if not requirements:
        return ()
    filled: Int = 1
    for length in dict.fromkeys([length for tensor in tensors for length in tensor.shape]):
        filled = minimum(filled, length != 0)
    empty = 1 - filled
    return tuple(Requirement(maximum(each.holds, empty), *each[1:]) for each in requirements)
