"""The back end for `torch.compile`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np
import torch

from maiaray.api.run import KernelRun
from maiaray.torch.compiled import Compiled, Options, require_known
from maiaray.torch.graph import Origin


class Backend:
    """For `torch.compile(module, backend=Backend(...))`. It takes the options of `compile`."""

    def __init__(self, **options: Unpack[Options]) -> None:
        require_known(options)
        # Otherwise torch.compile does not notice a hook that is added after the first call.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        self._options = options
        self.last_run: KernelRun | None = None
        """Of the graph that ran last."""
        self.folded: tuple[Origin, ...] = ()
        """What the host worked out for that graph while compiling."""

    def __call__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        if not InstructionTranslator.current_tx().one_graph:
            warnings.warn(
                "Without fullgraph=True, whatever torch.compile cannot trace runs on the host and "
                "takes no modelled time.",
                stacklevel=2,
            )
        module = _Replay(graph, examples)
        compiled = Compiled(module, self._options)

        def call(*arguments: Any) -> Any:
            result = compiled(*module.take_weights(arguments))
            self.last_run, self.folded = compiled.last_run, compiled.folded
            return result

        return call


class _Replay(torch.nn.Module):  # type: ignore[misc]
    """torch.compile passes weights as arguments. This makes them a module's own again."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        nodes = graph.graph.find_nodes(op="placeholder")
        # A Python float that has differed between two compilations comes as a tensor.
        self._is_float = [node.meta["grapharg"].pass_arg_as_tensor for node in nodes]
        self._is_weight = [
            isinstance(each, torch.nn.Parameter) or "_buffers" in node.name
            for node, each in zip(nodes, examples, strict=True)
        ]

    def take_weights(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the other arguments."""
        for place, each in enumerate(arguments):
            if self._is_weight[place]:
                setter = self.register_buffer
                setter = self.register_parameter if isinstance(each, torch.nn.Parameter) else setter
                setter(f"weight_{place}", each)
        return [
            np.float64(each.item()) if self._is_float[place] else each
            for place, each in enumerate(arguments)
            if not self._is_weight[place]
        ]

    def forward(self, *inputs: Any) -> Any:
        others = iter(inputs)
        arguments = [
            getattr(self, f"weight_{place}") if is_weight else next(others)
            for place, is_weight in enumerate(self._is_weight)
        ]
        # Node by node, so that each keeps the names and lines that torch.compile found for it.
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.Interpreter(self.graph).run(*arguments)
