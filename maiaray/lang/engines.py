"""What every engine's queue shares. Each call adds one instruction in every unit."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from maiaray.isa.expr import Int, maximum, minimum
from maiaray.isa.program import Instruction, Level, Opcode, Queue, Requirement, Signal, Wait
from maiaray.lang.draft import Draft, fixed, refuse, whole
from maiaray.lang.storage import Condition, Semaphore
from maiaray.lang.tensor import Tensor

Conditions = Semaphore | Condition | Sequence[Semaphore | Condition] | None


class Options(TypedDict, total=False):
    """Every instruction takes up to two waits and two signals, beside those that are inferred."""

    wait: Conditions
    signal: Conditions


class EngineQueue:
    def __init__(self, draft: Draft, queue: Queue) -> None:
        self._draft = draft
        self._queue = queue

    def sync(
        self,
        *,
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
        **options: Unpack[Options],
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
        options: Options,
        reads_outputs: bool = False,
        priority: int = 0,
        claims: Sequence[tuple[Tensor, bool]] = (),
    ) -> None:
        require_known(options)
        waits = _conditions(options.get("wait", ()), Wait)
        signals = _conditions(options.get("signal", ()), Signal)
        tensors = (*inputs, *outputs)
        for condition in (*waits, *signals):
            if condition._draft is not self._draft:
                refuse("this semaphore belongs to another kernel.")
            requirements += condition._requirements
        # An instruction with an empty operand touches nothing, so its windows may lie anywhere.
        filled: Int = 1
        for length in dict.fromkeys(length for tensor in tensors for length in tensor.shape):
            filled = minimum(filled, length != 0)
        requirements += tuple(
            each._replace(holds=maximum(each.holds, 1 - filled))
            for tensor in tensors
            for each in tensor._requirements
        )
        instruction = Instruction(
            opcode,
            self._queue,
            tuple(each._condition for each in waits if isinstance(each._condition, Wait)),
            tuple(each._condition for each in signals if isinstance(each._condition, Signal)),
            tuple(tensor._operand() for tensor in inputs),
            tuple(tensor._operand() for tensor in outputs),
            tuple(map(whole, arguments)),
            requirements,
            occurrence=self._draft.occurrence,
            priority=fixed(priority, "a priority"),
        )
        uses = [
            *((tensor, True, False) for tensor in inputs),
            *((tensor, reads_outputs, True) for tensor in outputs),
            *((tensor, not writes, writes) for tensor, writes in claims),
        ]
        for tensor in tensors:
            if tensor._manual:
                self._draft.follow(tensor._block, self._queue.level)
        self._draft.issue(
            instruction,
            [
                (tensor._block, reads, writes, min(tensor._scope, self._queue.level))
                for tensor, reads, writes in uses
                if not tensor._manual
            ],
        )

    def _own(self, *tensors: object, neighbours: bool = False) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                refuse(f"an operand is a tensor, not {type(tensor).__name__}.")
            if tensor._draft is not self._draft:
                refuse(f"{tensor.name} belongs to another kernel.")
            level = tensor._block.storage.level
            beside = neighbours and (level, tensor._scope) == (Level.TILE, Level.CLUSTER)
            if tensor._scope < level <= self._queue.level and not beside:
                refuse(f"the {self._queue.name} cannot reach {tensor.name} in another unit.")


def require_known(options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        refuse(f"there is no option {unknown.pop()!r}.")


def _conditions(given: Conditions, kind: type[Wait] | type[Signal]) -> list[Condition]:
    conditions = []
    for each in given if isinstance(given, Sequence) else [given]:
        if each is None:
            continue
        if isinstance(each, Semaphore):
            conditions.append(each.take() if kind is Wait else each.give())
        elif isinstance(each, Condition) and isinstance(each._condition, kind):
            conditions.append(each)
        else:
            forms = "take() or reach()" if kind is Wait else "give()"
            refuse(f"a {kind.__name__.lower()} is a semaphore, or its {forms}.")
    return conditions
