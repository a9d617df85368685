"""`Operators`, which gives every operator a label, safe outputs and errors at the user's line."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import copy_blocks
from maiaray.lang import Format, Int, Kernel, Tensor
from maiaray.operators import attention, elementwise, images, layout, norms, products, reductions
from maiaray.operators.context import Context, shape_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OCCURRENCES = 100_000


def _operator(
    name: str, write: Callable[Concatenate[Context, Arguments], Result]
) -> Callable[Concatenate["Operators", Arguments], Result]:
    @wraps(write)
    def method(self: "Operators", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        context = self._context
        try:
            with self.labelled(name):
                result: Result = _apart(context, write, args, kwargs)
                return result
        except ProgramError as error:
            raise _at(sys._getframe(1), name, error) from None
        finally:
            context.release_scratch()

    return method


def _apart(
    context: Context, write: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call an operator. If its `out` shares a buffer with an operand, it writes a copy first."""
    out = kwargs.get("out")
    outs = _tensors([out])
    inputs = _tensors([*args, *(value for key, value in kwargs.items() if key != "out")])
    for tensor in (*inputs, *outs):
        if not tensor.in_hbm:
            raise ProgramError(f"operators work on tensors in HBM, not on {tensor!r}.")
    context.require_usable([*inputs, *outs])
    if out is not None and len(outs) != (len(out) if isinstance(out, Sequence) else 1):
        raise ProgramError("`out` is a tensor in HBM, or one for each result.")
    written = {each.name for each in outs}
    if len(written) == len(outs) and written.isdisjoint(each.name for each in inputs):
        return write(context, *args, **kwargs)
    copies = [context.scratch(shape_of(each), each.dtype) for each in outs]
    instead = copies if isinstance(out, Sequence) else copies[0]
    result = write(context, *args, **kwargs | {"out": instead})
    for copy, target in zip(copies, outs, strict=True):
        copy_blocks(context.space, copy, target)
    return tuple(outs) if isinstance(result, tuple) else outs[0]


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
    return [item for each in lists for item in each if isinstance(item, Tensor)]


def _at(frame: FrameType, name: str, error: ProgramError) -> ProgramError:
    finding = error.finding
    message = finding.message.removeprefix(f"{finding.file}:{finding.line}: ")
    file, line = frame.f_code.co_filename.removeprefix(f"{Path.cwd()}/"), frame.f_lineno
    return ProgramError(f"{file}:{line}: {name}: {message}", kind=finding.kind, source=(file, line))


class Operators:
    """Writes operators into a kernel. They take the share `sram` of each tile's and cluster's SRAM.

    Each reads tensors in HBM, and returns its result in new HBM or in `out`.
    """

    def __init__(self, kernel: Kernel, sram: float = 1.0) -> None:
        self.kernel = kernel
        self._context = Context(kernel, sram)
        self._prefix = ""
        self._occurrence: Int | None = None
        self._calls: Counter[str] = Counter()

    @contextmanager
    def named(self, label: str, occurrence: Int | None = None) -> Iterator[None]:
        """Label the body's operators "label/operator". In a loop, give its index as well."""
        outer = self._prefix, self._occurrence
        self._prefix += f"{label}/"
        self._occurrence = outer[1] if occurrence is None else occurrence
        try:
            yield
        finally:
            self._prefix, self._occurrence = outer

    def labelled(self, name: str) -> AbstractContextManager[None]:
        """Label your own instructions as an operator of this name would be."""
        label = self._context.label = self._prefix + name
        occurrence = self._occurrence
        if occurrence is None:
            occurrence = self._calls[label] % _OCCURRENCES
        self._calls[label] += 1
        return self.kernel.operation(label, occurrence)

    def empty(self, shape: Sequence[int], dtype: Format) -> Tensor:
        """A result that is yet to be written."""
        self._context.label = self._prefix + "empty"
        return self._context.result(shape, dtype, dtype, None)

    def free_all_but(self, *kept: Tensor) -> None:
        """Free every result of which no view is among these."""
        names = {each.name for each in kept}
        self.free(*[each for name, each in self._context.results.items() if name not in names])

    def free(self, *results: Tensor) -> None:
        """Let later results of the same shape and format use these results' HBM."""
        for result in results:
            self._context.free(result)

    matmul = _operator("matmul", products.matmul)
    linear = _operator("linear", products.linear)
    attention = _operator("attention", attention.attention)

    conv2d = _operator("conv2d", images.conv2d)
    max_pool2d = _operator("max_pool2d", images.max_pool2d)
    avg_pool2d = _operator("avg_pool2d", images.avg_pool2d)

    map = _operator("map", elementwise.map_elements)
    map_rows = _operator("map_rows", elementwise.map_rows)
    full = _operator("full", elementwise.full)

    sum = _operator("sum", reductions.reduction("sum"))
    mean = _operator("mean", reductions.reduction("mean"))
    max = _operator("max", reductions.reduction("max"))
    min = _operator("min", reductions.reduction("min"))
    argmax = _operator("argmax", reductions.argmax)
    top_k = _operator("top_k", reductions.top_k)
    softmax = _operator("softmax", norms.softmax)
    layer_norm = _operator("layer_norm", norms.layer_norm)
    rms_norm = _operator("rms_norm", norms.rms_norm)

    copy = _operator("copy", layout.copy)
    cast = _operator("cast", layout.cast)
    reshape = _operator("reshape", layout.reshape)
    permute = _operator("permute", layout.permute)
    transpose = _operator("transpose", layout.transpose)
    concat = _operator("concat", layout.concat)
    gather = _operator("gather", layout.gather)
    scatter = _operator("scatter", layout.scatter)
