"""The queues of a unit's engines. Each call adds one instruction to the queue in every unit."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypedDict, Unpack

from maiaray.isa.expr import Int, maximum, minimum, same
from maiaray.isa.program import Engine, Instruction, Opcode, Queue, Requirement, Signal, Wait
from maiaray.lang.draft import Draft, fixed, refuse, require, whole
from maiaray.lang.storage import Condition, Semaphore
from maiaray.lang.tensor import Tensor, require_shape
from maiaray.lang.values import Recording
from maiaray.numerics.formats import bf16, fp16, fp32, int32

Conditions = Semaphore | Condition | Sequence[Semaphore | Condition]


class Options(TypedDict, total=False):
    """Every instruction takes up to two waits and two signals, beside those that are inferred."""

    wait: Conditions
    signal: Conditions


class EngineQueue:
    def __init__(self, draft: Draft, queue: Queue) -> None:
        self._draft = draft
        self._queue = queue

    def sync(self, **options: Unpack[Options]) -> None:
        """Only wait and signal, after everything earlier in this queue."""
        self._issue(Opcode.SYNC, [], [], (), (), options)

    def _issue(
        self,
        opcode: Opcode,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        arguments: Sequence[Int],
        requirements: tuple[Requirement, ...],
        options: Options,
        reads_outputs: bool = False,
    ) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            refuse(f"there is no option {unknown.pop()!r}.")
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
        )
        self._draft.issue(
            instruction,
            [
                (
                    tensor._block,
                    position < len(inputs) or reads_outputs,
                    position >= len(inputs),
                    min(tensor._scope, self._queue.level),
                )
                for position, tensor in enumerate(tensors)
            ],
        )

    def _own(self, *tensors: object) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                refuse(f"an operand is a tensor, not {type(tensor).__name__}.")
            if tensor._draft is not self._draft:
                refuse(f"{tensor.name} belongs to another kernel.")
            level = tensor._block.storage.level
            if tensor._scope < level <= self._queue.level:
                refuse(f"the {self._queue.name} cannot reach {tensor.name} in another unit.")


def _conditions(given: Conditions, kind: type[Wait] | type[Signal]) -> list[Condition]:
    conditions = []
    for each in given if isinstance(given, Sequence) else [given]:
        if isinstance(each, Semaphore):
            conditions.append(each.take() if kind is Wait else each.give())
        elif isinstance(each, Condition) and isinstance(each._condition, kind):
            conditions.append(each)
        else:
            forms = "take() or reach()" if kind is Wait else "give()"
            refuse(f"a {kind.__name__.lower()} is a semaphore, or its {forms}.")
    return conditions


class Dma(EngineQueue):
    """A unit's first DMA engine. `dma[1]` is the second."""

    def __getitem__(self, lane: int) -> Self:
        return type(self)(self._draft, self._queue._replace(lane=fixed(lane, "a DMA engine")))

    def copy(self, source: Tensor, target: Tensor, **options: Unpack[Options]) -> None:
        """Move a tensor of up to four axes. A tile's DMA also converts its format."""
        self._own(source, target)
        alike = require_shape(target.shape, source.shape, "the target")
        self._issue(Opcode.COPY, [source], [target], (), alike, options)

    def gather(
        self,
        table: Tensor,
        indices: Tensor,
        target: Tensor,
        *,
        first_row: Int = 0,
        fill: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """`target[i] = table[indices[i] - first_row]`. With `fill`, missing rows are zeros."""
        self._own(table, indices, target)
        if indices.dtype is not int32 or len(indices.shape) != 1 or table.dtype is not target.dtype:
            refuse("a gather takes one axis of int32 indices, and keeps the table's format.")
        alike = require_shape(target.shape, (indices.shape[0], *table.shape[1:]), "the target")
        self._issue(Opcode.GATHER, [table, indices], [target], (first_row, fill), alike, options)


class TensorUnit(EngineQueue):
    def multiply(
        self,
        left: Tensor,
        right: Tensor,
        out: Tensor,
        *,
        accumulate: Int = False,
        transposed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """`out = left @ right`, or `+=`. With `transposed`, `right` has a row per output column."""
        self._own(left, right, out)
        if any(len(tensor.shape) != 2 for tensor in (left, right, out)):
            refuse("the tensor unit multiplies tensors of two axes.")
        if {left.dtype, right.dtype} != {bf16} or out.dtype not in (fp32, bf16, fp16):
            refuse("the tensor unit multiplies bf16 operands into fp32, bf16 or fp16.")
        needed = (left.shape[1], out.shape[1])
        shapes = require_shape(right.shape, needed[::-1] if transposed else needed, "`right`")
        shapes += require_shape(out.shape, (left.shape[0], out.shape[1]), "`out`")
        arguments = (whole(accumulate), transposed)
        reads_out = not same(arguments[0], 0)
        self._issue(Opcode.MULTIPLY, [left, right], [out], arguments, shapes, options, reads_out)


class VectorProcessor(EngineQueue):
    def run(
        self,
        function: Callable[..., Any],
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        **options: Unpack[Options],
    ) -> None:
        """Run `function` of one `Value` per input as a single instruction; store its results."""
        reads = inputs if isinstance(inputs, Sequence) else [inputs]
        writes = outputs if isinstance(outputs, Sequence) else [outputs]
        self._own(*reads, *writes)
        recording = Recording([tensor.shape for tensor in reads])
        returned = function(*[recording.add("load", (), index) for index in range(len(reads))])
        results = returned if isinstance(returned, Sequence) else [returned]
        if len(results) != len(writes):
            refuse(f"the function gives {len(results)} results for {len(writes)} outputs.")
        for index, (result, tensor) in enumerate(zip(results, writes, strict=True)):
            stored = recording.add("store", [result], index)
            recording.require_stretch(stored.shape, tensor.shape, f"result {index}")
        programs = self._draft.vector_programs
        number = programs.setdefault(tuple(recording.steps), len(programs))
        arguments = (number, *recording.scalars)
        self._issue(Opcode.VECTOR, reads, writes, arguments, recording.requirements, options)


class Network:
    """The chip's first channel. `network[1]` is the second.

    The n-th send to a chip on a channel meets that chip's n-th receive from here on it.
    """

    def __init__(self, draft: Draft, chips: int, queue: Queue) -> None:
        self._draft = draft
        self._chips = chips
        self._queue = queue
        self.sends = EngineQueue(draft, queue._replace(engine=Engine.SEND))
        self.receives = EngineQueue(draft, queue._replace(engine=Engine.RECEIVE))

    def __getitem__(self, channel: int) -> "Network":
        return Network(
            self._draft, self._chips, self._queue._replace(lane=fixed(channel, "a channel"))
        )

    def send(self, source: Tensor, peer: Int, **options: Unpack[Options]) -> None:
        self.sends._own(source)
        self.sends._issue(Opcode.SEND, [source], [], [peer], self._known(peer), options)

    def receive(self, target: Tensor, peer: Int, **options: Unpack[Options]) -> None:
        self.receives._own(target)
        self.receives._issue(Opcode.RECEIVE, [], [target], [peer], self._known(peer), options)

    def _known(self, peer: Int) -> tuple[Requirement, ...]:
        peer, message = whole(peer), "there is no chip {} among the kernel's {}."
        return require((peer >= 0) * (peer < self._chips), message, peer, self._chips)
