"""The vector processor's queue."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from maiaray.isa.program import Opcode
from maiaray.lang.draft import refuse
from maiaray.lang.engines import EngineQueue, Options
from maiaray.lang.tensor import Tensor
from maiaray.lang.values import Recording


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
