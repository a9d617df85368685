"""Traces a module into a graph without side effects, of the operators that have rules."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from maiaray.errors import InputError
from maiaray.torch.blame import users_code
from maiaray.torch.decompositions import decompositions
from maiaray.torch.graph import Node
from maiaray.torch.host import identity
from maiaray.torch.placed import bytes_of
from maiaray.torch.rules.table import USERS
from maiaray.torch.state import State, apply
from maiaray.torch.structure import Structure

_WRITTEN = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_Layout = tuple[Sequence[int], Sequence[int], int]


class Trace:
    """One run of the module's Python. `given` holds the positional and the named arguments.

    Each call has its own, since nothing less tells all that `forward` reads: attributes, hooks,
    closures, globals, the environment, random numbers.
    """

    def __init__(self, module: torch.nn.Module, given: Structure) -> None:
        state, examples = State(module), tuple(each.detach() for each in given.tensors)
        self._owned = _tensors_of(module)
        self._views: dict[int, tuple[int, _Layout | None]] = {}

        def call(tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            args, kwargs = arguments = given.filled(tensors)
            traced, bases = Structure(arguments), [*tensors, *_tensors_of(module)]
            before, layouts = traced.contents(), list(map(identity, bases))
            with state.undone() as changes:
                result = module(*args, **kwargs)
            self._returned = Structure((result, traced.contents(), changes), traced, state.objects)
            traced.overwrite(before)
            if not traced.equals(Structure(arguments)) or layouts != list(map(identity, bases)):
                raise InputError(
                    "The module changes an argument or a buffer in a way that cannot be passed "
                    "back. It may change a tensor's values, a list, a dict and a __dict__."
                )
            self._views = _views_among(self._returned.tensors, bases)
            return tuple(self._returned.tensors)

        # torch.export itself leaves a module with copies of its lists and dicts.
        with _exporting(), state.undone():
            self.program = torch.export.export(_Flat(module, call), examples, strict=False)
        stored = {**self.program.state_dict, **self.program.constants}
        self.stored: dict[str, torch.Tensor] = {
            name: each.detach() for name, each in stored.items()
        }
        """Parameters, buffers and all other tensors that are not arguments."""
        self.computation = (
            self.program.graph_module.print_readable(
                print_output=False, include_stride=True, include_device=True
            ),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.get_default_dtype(),
            dict(USERS),
        )
        """With `stored`, all that the kernel depends on."""

    def finish(self, outputs: list[torch.Tensor], given: Structure, lasts: bool) -> Any:
        """The module's result. Its changes to its own state are made if the run `lasts`."""
        bases = [*given.tensors, *self._owned]
        for place, (number, layout) in self._views.items() if lasts else ():
            outputs[place] = base = bases[number]
            if layout is not None:
                shape, strides, offset = layout
                outputs[place] = base.detach().as_strided(
                    shape, strides, base.storage_offset() + offset
                )
        result, contents, changes = self._returned.filled(outputs, given)
        given.overwrite(contents)
        if lasts:
            apply(changes)
        return result


@dataclass(frozen=True)
class Capture:
    trace: Trace
    graph: torch.fx.Graph
    weights: dict[Node, torch.Tensor]
    inputs: list[Node]
    """The call's tensors, and then `state`."""
    state: list[str]
    """The names of the buffers that the module changes in place."""
    overwritten: dict[int, int]
    """For each output that only replaces an input's values, which input."""
    digests: dict[str, bytes]
    """Of the other stored tensors. PyTorch's own count of changes misses those through `.data`."""

    def serves(self, trace: Trace) -> bool:
        """Whether a kernel that was lowered from this does what a later trace says."""
        if trace.computation != self.trace.computation:
            return False
        for name, digest in self.digests.items():
            pair = (each.stored[name] for each in (trace, self.trace))
            if any(_digest(each) != digest for each in {identity(t): t for t in pair}.values()):
                return False
        return True


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The module as a function from tensors to tensors."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._call(tensors)


def capture(trace: Trace) -> Capture:
    with _exporting():
        program = trace.program.run_decompositions(decompositions())
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    changed = [each.target for each in signature.output_specs if each.kind in _WRITTEN]
    inputs, owned = {}, {}
    for each in signature.input_specs:
        if each.kind == InputKind.USER_INPUT:
            inputs[each.arg.name] = nodes[each.arg.name]
        elif each.target in stored:
            owned[each.target] = nodes[each.arg.name]
    inputs |= {name: owned.pop(name) for name in changed}
    overwritten = {
        place: list(inputs).index(each.target)
        for place, each in enumerate(signature.output_specs)
        if each.kind != OutputKind.USER_OUTPUT and each.target in inputs
    }
    weights = {node: stored[name].detach() for name, node in owned.items()}
    digests = {name: _digest(each) for name, each in trace.stored.items() if name not in changed}
    return Capture(trace, program.graph, weights, [*inputs.values()], changed, overwritten, digests)


def _tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    lists = (module.named_parameters, module.named_buffers)
    return [tensor for named in lists for _, tensor in named(remove_duplicate=False)]


def _views_among(
    results: Sequence[torch.Tensor], bases: Sequence[torch.Tensor]
) -> dict[int, tuple[int, _Layout | None]]:
    """Which results are a base or a view of one. A later write to either must show in both."""
    numbers = {identity(each)[0]: number for number, each in enumerate(bases)}
    views: dict[int, tuple[int, _Layout | None]] = {}
    for place, x in enumerate(results):
        number = numbers.get(identity(x)[0]) if isinstance(x, torch.Tensor) else None
        if number is not None and x.dtype == (base := bases[number]).dtype:
            layout = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
            views[place] = number, None if x is base else layout
    return views


@contextmanager
def _exporting() -> Iterator[None]:
    with users_code(), torch.no_grad(), warnings.catch_warnings():
        # PyTorch copies one of its own deprecated classes.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield


def _digest(tensor: torch.Tensor) -> bytes:
    return b"" if tensor.is_meta else hashlib.sha256(bytes_of(tensor).data).digest()
