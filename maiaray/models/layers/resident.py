"""The weights and the KV cache, which stay on a chip from launch to launch."""

from maiaray.kernels.factor import Factor
from maiaray.kernels.multiply import Activation, describe, multiply_by
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Kernel, Tensor, bf16, high, minimum
from maiaray.models.layers.plan import Plan, Shape

KV_CACHE = "KV cache"


class Resident:
    def __init__(self, kernel: Kernel, plan: Plan, shape: Shape) -> None:
        self._kernel, self._activations = kernel, plan.narrowing.activations
        self.holdings = dict(shape.holdings)
        self._buffers: dict[str, Tensor] = {}
        self._pinned: dict[str, Tensor] = {}
        for name, holding in self.holdings.items():
            for buffer, (lengths, dtype) in holding.buffers(name).items():
                self._buffers[buffer] = self._in_hbm(buffer, lengths, dtype, holding.parts > 1)
            if holding.pinned:
                lengths = (holding.pinned, holding.part_rows, holding.columns)
                self._pinned[name] = kernel.cluster.buffer(
                    lengths, holding.dtype, f"pinned {name}", persistent=True
                )
        self.cache = self._in_hbm(KV_CACHE, plan.cache_shape(shape), plan.narrowing.kv, True)
        """(pages, tokens in a page, KV heads, *entry)"""
        pages, tokens, *entry = self.cache.shape
        self.slots = self.cache.reshape(pages * tokens, *entry)

    def pin(self) -> None:
        cluster = self._kernel.cluster
        for name, pinned in self._pinned.items():
            part = cluster.index % self.holdings[name].parts
            cluster.dma.copy(self._buffers[f"{name} weights"][part, : pinned.shape[0]], pinned)

    def vector(self, name: str, index: Int) -> Tensor | None:
        return self._buffers[f"{name} weights"][0, index, 0] if name in self.holdings else None

    def matrix(self, name: str, index: Int) -> Tensor:
        """As one tensor, which needs its stack to have one part or one matrix."""
        holding = self.holdings[name]
        matrix = self._buffers[f"{name} weights"][:, index]
        return matrix.reshape(holding.parts * holding.part_rows, holding.columns)[: holding.rows]

    def plain(self, name: str, index: Int) -> tuple[Tensor, Tensor | None] | None:
        """A matrix and its bias, if it takes no more than those to multiply by it."""
        holding, biases = self.holdings[name], self._buffers.get(f"{name} biases")
        converts = holding.dtype is not bf16 and self._activations is not bf16
        if holding.parts > 1 or holding.pinned or holding.block or converts:
            return None
        return self.matrix(name, index), biases and biases[0, index, 0]

    def apply(
        self,
        space: Workspace,
        name: str,
        index: Int,
        left: Tensor,
        out: Tensor,
        *,
        likely_rows: int | None = None,
        alone: bool = False,
        activation: Activation | None = None,
    ) -> None:
        """`out = left @ matrix.T + bias`. `likely_rows` is for when there are seldom the most.

        If `alone`, each cluster has operands of its own, and the stack has one part.
        """
        holding = self.holdings[name]
        part = self._kernel.cluster.index % holding.parts
        out = out[:, part * holding.part_rows : (part + 1) * holding.part_rows]
        rows, block = out.shape[1], holding.block or (1, 1)
        weights, scales, biases = (
            self._buffers.get(f"{name} {kind}") for kind in ("weights", "scales", "biases")
        )
        assert weights is not None
        activations = bf16 if holding.dtype is bf16 else self._activations
        # Blocks that are rescaled in FP8 are rounded again, which only narrow activations justify.
        exact = holding.block and holding.block[1] < holding.columns and activations is bf16
        held = bf16 if exact else holding.dtype
        pinned = self._pinned.get(name)
        factor = Factor(
            weights[part, index, :rows],
            held,
            bias=biases and biases[part, index, 0, :rows],
            scales=scales and scales[part, index, : rows // block[0]],
            block=block,
            pinned=pinned and pinned[minimum(index, holding.pinned - 1), :rows],
            is_pinned=index < holding.pinned,
        )
        problem = describe(left, activations, factor, out)._replace(
            height=min(likely_rows or high(left.shape[0]), high(left.shape[0])),
            alone=alone or holding.parts > 1,
            whole_depth=likely_rows is not None or pinned is not None,
            chained=True,
        )
        multiply_by(space, left, factor, out, problem, activation)

    def _in_hbm(self, name: str, shape: tuple[int, ...], dtype: Format, near: bool) -> Tensor:
        device = self._kernel.device
        if near and self._kernel.system.hbm.regions > 1:
            return device.buffer(shape, dtype, name, persistent=True, region="split")
        return device.buffer(shape, dtype, name, persistent=True)
