"""`compile`, and the callable that it returns."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypedDict, Unpack

import torch

from maiaray.api.hosting import PodChoice
from maiaray.api.running import KernelRun, RunOptions, run
from maiaray.api.session import Faults
from maiaray.errors import CapacityError, InputError, ProgramError
from maiaray.lang import Kernel
from maiaray.systems import Overrides, System, load_system
from maiaray.systems.wiring import Wiring
from maiaray.torch.builder import Builder
from maiaray.torch.capture import capture
from maiaray.torch.graph import Origin
from maiaray.torch.lowering import Lowering
from maiaray.torch.placed import Placed
from maiaray.torch.structure import Structure
from maiaray.trace.words import Detail


class Options(TypedDict, total=False):
    system: str | os.PathLike[str] | System
    overrides: Overrides
    profile: str | None
    chips: int | Sequence[int]
    plan: Mapping[str, object]
    fuse: bool
    sram: float
    values: bool
    checks: bool
    stop_at_nan: bool
    faults: Faults
    actors: int | str
    address: str | None
    pod: PodChoice
    retries: int
    out: str | os.PathLike[str] | None
    detail: Detail
    seed: int
    progress: bool


_FOR_COMPILING = ("system", "overrides", "profile", "chips", "plan", "fuse", "sram", "values")


def compile(  # noqa: A001
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[Any] | Mapping[str, Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> "Compiled":
    """Lower a module onto emulated chips, for inputs shaped like the examples.

    `example_inputs` are its positional arguments, its only one, or its named ones.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"compile takes a torch.nn.Module, not {type(module).__name__}.")
    kwargs = dict(example_kwargs or {})
    args = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), {**example_inputs, **kwargs}
    compiled = Compiled(module, options)
    compiled._prepare(args, kwargs)
    return compiled


def require_known(options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise InputError(f"There is no option {min(unknown)!r}. There are {known}.")
    if not isinstance(options.get("plan", {}), Mapping):
        raise InputError("A plan is a dict from the names of linear layers to their styles.")


class Compiled:
    """Call it as you would the module. It compiles again if shapes or weights have changed."""

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        require_known(options)
        self.last_run: KernelRun | None = None
        """The modelled time of the latest call, and the folder of its trace."""
        self.folded: tuple[Origin, ...] = ()
        """Each operator that depends on no input, and so ran once on the host while compiling."""
        self._module, self._options = module, options
        self._signature: object = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.last_run = None
        given = self._prepare(args, kwargs)
        captured, values = self._captured, self._values
        inputs = [*given.tensors, *captured.state]
        if values:
            self._builder.host.write({f"input {n}": each for n, each in enumerate(inputs)})
        chosen: Any = {k: v for k, v in self._options.items() if k not in _FOR_COMPILING}
        defaults: RunOptions = {"values": values, "checks": False}
        self.last_run = result = run(self._builder.kernel, **defaults | chosen)
        if not result.finished:
            first = result.findings[0]
            source = None if first.file is None else (first.file, first.line or 0)
            raise ProgramError(first.message, kind=first.kind, source=source)
        outputs = dict(enumerate(self._outputs(result)))
        for place, number in captured.overwritten.items():
            new = outputs.pop(place)
            if values:
                inputs[number].data.copy_(new)
        returned, contents = captured.returned.filled(list(outputs.values()), given)
        given.overwrite(contents)
        return returned

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Structure:
        module = self._module
        given = Structure((tuple(args), dict(sorted(kwargs.items()))))
        weights = list(chain(module.parameters(), module.buffers()))
        on_meta = any(each.is_meta for each in weights or given.tensors)
        self._values = self._options.get("values", not on_meta)
        if self._values and (on_meta or any(each.is_meta for each in given.tensors)):
            raise InputError(
                "Tensors on the meta device have no values. For timing alone, put the module "
                "there too, or give values=False."
            )
        if not self._values and any(not each.is_meta for each in given.tensors):
            # A copy, or the caller's KV cache would be left with tensors that have no values.
            given = Structure(given.filled([each.to("meta") for each in given.tensors]))
        versions = [(id(each), each.data_ptr(), _version(each)) for each in weights]
        modes = [each.training for each in module.modules()]
        if (signature := (given.signature, versions, modes)) != self._signature:
            self._signature = None
            self._lower(given, "meta" if on_meta else "cpu")
            self._signature = signature
        return given

    def _lower(self, given: Structure, device: str) -> None:
        options = self._options
        system = load_system(
            options.get("system", "maia200"), options.get("overrides", ()), options.get("profile")
        )
        chips = Wiring(system).choose(options.get("chips", 1))
        kernel = Kernel(system, chips=chips, name=type(self._module).__name__)
        if kernel.chips > 1 and not options.get("plan"):
            raise InputError(f"Without a plan, all {kernel.chips} chips would do the same work.")
        self._builder = Builder(kernel, options.get("sram", 1.0))
        examples = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in given.tensors]
        self._captured = capture(self._module, Structure(given.filled(examples)))
        plan, fuse = options.get("plan", {}), options.get("fuse", True)
        with torch.device("cpu"):  # The caller's default may be the meta device.
            self._lowering = Lowering(self._builder, self._captured, plan, fuse)
        self.folded = tuple(self._lowering.folded)
        try:
            kernel.build()
        except CapacityError as error:
            raise InputError(f"The module does not fit. {error}") from error

    def _outputs(self, result: KernelRun) -> list[torch.Tensor]:
        outputs = []
        for x, like in zip(self._lowering.outputs, self._lowering.examples, strict=True):
            new = torch.empty(
                like.shape, dtype=like.dtype, device="cpu" if self._values else "meta"
            )
            if self._values:
                read = self._builder.host.read(x, result.outputs) if isinstance(x, Placed) else x
                new.copy_(read.reshape(like.shape))
            outputs.append(new)
        return outputs


def _version(weight: torch.Tensor) -> int:
    """PyTorch counts the changes to a tensor, unless it was made in inference mode."""
    return 0 if weight.is_inference() else int(weight._version)
