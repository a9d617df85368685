"""The dense feed-forward block, which is also what an expert computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from maiaray.kernels.calls import Swiglu
from maiaray.kernels.pointwise import Clamp, swiglu
from maiaray.kernels.rows import map_elements
from maiaray.lang import Int, Tensor
from maiaray.models.layers.block import BlockKind, BlockProgram, Part, Stack, Variant
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.norms import Function
from maiaray.models.spec.tensors import LAYER, Linear, Source
from maiaray.models.stage.context import LayerContext, MicroBatch


@dataclass(frozen=True, kw_only=True)
class Mlp(BlockKind):
    width: int
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Function | None = None
    """Instead of SiLU."""
    clamp: Clamp | None = None
    prefix: str = ""
    """Of its stacks and operations."""

    @classmethod
    def named(cls, width: int, module: str = f"{LAYER}.mlp", prefix: str = "") -> "Mlp":
        """With Llama's names within that module."""
        gate, up, down = (Linear(f"{module}.{each}_proj") for each in ("gate", "up", "down"))
        return cls(width=width, gate=gate, up=up, down=down, prefix=prefix)

    @property
    def most_shards(self) -> int:
        return self.width

    def tensors(
        self, width: int, layer: int, expert: tuple[int, int] | None = None
    ) -> dict[str, Source]:
        widening = (self.width, width)
        linears = {"gate": (self.gate, widening), "up": (self.up, widening)}
        return {
            key: linear.source(*shape, layer, "expert" if expert else "dense", expert)
            for key, (linear, shape) in (linears | {"down": (self.down, widening[::-1])}).items()
            if linear
        }

    def parts(self, inner: range) -> dict[str, list[Part]]:
        """By stack, for a chip that has those of its columns."""
        keys = ["gate", "up"] if self.gate else ["up"]
        return {
            self.prefix + " and ".join(keys): [(each, inner, None) for each in keys],
            f"{self.prefix}down": [("down", None, inner)],
        }

    def stacks(self, shard: Shard, layers: Sequence[int]) -> dict[str, Stack]:
        by_stack = self.parts(shard.columns(self.width))
        return {name: self.stack(shard, layers, *parts) for name, parts in by_stack.items()}

    def program(self, stage: LayerContext, variant: Variant) -> "MlpProgram":
        return MlpProgram(self, stage, variant)

    @property
    def gate_label(self) -> str:
        return self.prefix + ("gate" if self.activation else "swiglu")

    def write_gate(self, stage: LayerContext, both: Tensor, out: Tensor) -> None:
        """`both` has the gate's columns, and then as many of `up`."""
        gate, up = both[:, : out.shape[1]], both[:, out.shape[1] :]
        if activation := self.activation:
            map_elements(stage.space, lambda g, u: activation(g) * u, [gate, up], [out])
        elif self.clamp:
            swiglu(stage.space, gate, up, out, self.clamp)
        else:
            stage.replacer.write(Swiglu(stage.space, gate, up, out))


class MlpProgram(BlockProgram):
    def __init__(self, spec: Mlp, stage: LayerContext, variant: Variant) -> None:
        super().__init__(stage, variant)
        rows, width = stage.most.rows, self.layout(f"{spec.prefix}down").columns
        self._spec = spec
        self._both = stage.buffer("gate and up", rows, 2 * width) if spec.gate else None
        self._gated = stage.buffer("gated", rows, width)

    def begin(self, batch: MicroBatch, layer: Int) -> None:
        spec, gated = self._spec, self._gated[: batch.rows]
        if self._both is None:
            self.apply(f"{spec.prefix}up", batch, layer, batch.normed, gated, spec.activation)
            return
        both = self._both[: batch.rows]
        self.apply(f"{spec.prefix}gate and up", batch, layer, batch.normed, both)
        with self.stage.operation(spec.gate_label, batch, layer):
            spec.write_gate(self.stage, both, gated)

    def finish(self, batch: MicroBatch, layer: Int) -> None:
        gated, out = self._gated[: batch.rows], batch.partial[: batch.rows]
        self.apply(f"{self._spec.prefix}down", batch, layer, gated, out)
