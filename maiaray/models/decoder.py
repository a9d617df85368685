"""One step of a Llama-style decoder, from token ids to the next token, as one chip program."""

from dataclasses import dataclass

from maiaray.collectives import Group
from maiaray.kernels.attention import decode_attention, prefill_attention
from maiaray.kernels.multiply import multiply
from maiaray.kernels.pointwise import rms_norm, rotate, swiglu
from maiaray.kernels.vocabulary import best_of_logits, choose_token, embed
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Kernel, Tensor, bf16, fp32, int32
from maiaray.models.config import ModelConfig
from maiaray.models.sharding import Shape
from maiaray.models.weights import cache_layout, weight_layout

TOKENS, LOGITS, BEST_LOGITS, NEXT_TOKENS = "tokens", "logits", "best logits", "next tokens"
"""The buffers that the host writes and reads."""

POSITION = "position"
"""The parameter that says where in their sequences a step's tokens begin."""


@dataclass(frozen=True)
class Step:
    batch: int
    tokens: int
    """New ones in each sequence."""
    positions: int
    """That the KV cache has room for."""


class Decoder:
    """The residual stream is FP32; weights, KV and everything that a multiply reads are BF16."""

    def __init__(self, kernel: Kernel, config: ModelConfig, shape: Shape, step: Step) -> None:
        self._kernel, self._config, self._shape, self._step = kernel, config, shape, step
        self._group = Group(kernel) if kernel.chips > 1 else None
        self._space = Workspace(kernel)
        self._position = kernel.parameter(POSITION, 0, step.positions - step.tokens)
        self._first_token = kernel.rank * config.vocabulary // kernel.chips
        layout = weight_layout(config, shape) | cache_layout(
            config, shape, step.batch, step.positions
        )
        self._stored = {
            name: kernel.device.buffer(lengths, dtype, name, persistent=True)
            for name, (lengths, dtype) in layout.items()
        }
        self._normed = self._activation("normed", config.width)
        self._partial = self._activation("partial sums", config.width)
        self._reduced = self._partial
        if kernel.chips > 1:
            self._reduced = self._activation("reduced sums", config.width)

    def write(self) -> None:
        kernel, config = self._kernel, self._config
        residuals = [self._activation(f"residual {side}", config.width, fp32) for side in "ab"]
        tokens = kernel.device.buffer(
            self._step.batch * self._step.tokens, int32, TOKENS, control=True
        )
        with kernel.operation("embedding"):
            embed(self._space, self._stored["embedding"], self._first_token, tokens, self._partial)
        self._reduce_and_norm(0, [], residuals[0])
        for layer in kernel.loop(config.layers):
            self._attention(layer)
            self._reduce_and_norm(2 * layer + 1, [residuals[0]], residuals[1])
            self._feed_forward(layer)
            self._reduce_and_norm(2 * layer + 2, [residuals[1]], residuals[0])
        self._next_tokens()

    def _reduce_and_norm(self, norm: Int, residual: list[Tensor], total: Tensor) -> None:
        """Add up the chips' partial sums, add them to the residual stream, and normalise that."""
        if self._group:
            with self._kernel.operation("all-reduce", norm):
                self._group.all_reduce(self._partial, self._reduced)
        with self._kernel.operation("norm", norm):
            gain, terms = self._stored["norm gains"][norm], [*residual, self._reduced]
            rms_norm(self._space, terms, gain, self._config.norm_epsilon, total, self._normed)

    def _attention(self, layer: Int) -> None:
        kernel, space, step, groups = self._kernel, self._space, self._step, self._shape.groups
        heads, kv_heads, head_dim = self._shape.heads, self._shape.kv_heads, self._config.head_dim
        projected = self._activation("qkv", (heads + 2 * kv_heads) * head_dim)
        rotated = self._activation("queries", heads * head_dim)
        attended = self._activation("attended", heads * head_dim)
        queries, out = (
            each.reshape(step.batch, step.tokens, heads, head_dim) for each in (rotated, attended)
        )
        keys, values = self._stored["key cache"][layer], self._stored["value cache"][layer]
        with kernel.operation("qkv", layer):
            multiply(space, self._normed, self._stored["qkv weights"][layer], projected)
        with kernel.operation("rotary", layer):
            self._rotate_and_cache(layer, projected, queries, [keys, values])
        with kernel.operation("attention", layer):
            if step.tokens == 1:
                context = self._position + 1
                decode_attention(space, groups, queries[:, 0], keys, values, context, out[:, 0])
            else:
                prefill_attention(space, groups, queries, keys, values, self._position, out)
        with kernel.operation("attention output", layer):
            weights = self._stored["attention output weights"][layer]
            multiply(space, attended, weights, self._partial)

    def _rotate_and_cache(
        self, layer: Int, projected: Tensor, queries: Tensor, caches: list[Tensor]
    ) -> None:
        step, position, head_dim = self._step, self._position, self._config.head_dim
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        parts = (slice(heads), slice(heads, heads + kv_heads), slice(heads + kv_heads, None))
        by_head = projected.reshape(step.batch, step.tokens, heads + 2 * kv_heads, head_dim)
        biases = []
        if self._config.qkv_bias:
            bias = self._stored["qkv biases"][layer].reshape(heads + 2 * kv_heads, head_dim)
            biases = [bias[part] for part in parts]
        new = [each[:, :, position : position + step.tokens].permute(0, 2, 1, 3) for each in caches]
        advancing = step.tokens > 1
        for sequence in self._kernel.loop(step.batch if advancing else 1):
            rows = (sequence, slice(None)) if advancing else (slice(None), 0)
            sources = [by_head[rows][:, part] for part in parts]
            targets = [each[rows] for each in (queries, *new)]
            frequencies = self._stored["rotary frequencies"]
            rotate(self._space, sources, biases, frequencies, position, advancing, targets)

    def _feed_forward(self, layer: Int) -> None:
        kernel, space, width = self._kernel, self._space, self._shape.ffn_width
        both, gated = self._activation("gate and up", 2 * width), self._activation("gated", width)
        with kernel.operation("gate and up", layer):
            multiply(space, self._normed, self._stored["gate and up weights"][layer], both)
        with kernel.operation("swiglu", layer):
            swiglu(space, both[:, :width], both[:, width:], gated)
        with kernel.operation("down", layer):
            multiply(space, gated, self._stored["down weights"][layer], self._partial)

    def _next_tokens(self) -> None:
        kernel, space, step = self._kernel, self._space, self._step
        device = kernel.device
        last = self._normed.reshape(step.batch, step.tokens, self._config.width)[:, -1]
        head = self._stored["embedding" if self._config.tied_embeddings else "output head"]
        logits = device.buffer((step.batch, self._shape.vocabulary), fp32, LOGITS)
        with kernel.operation("logits"):
            multiply(space, last, head, logits)
        with kernel.operation("next token"):
            best = device.buffer((step.batch, 2), fp32, BEST_LOGITS)
            best_of_logits(space, logits, self._first_token, best)
            candidates = best[None]
            if self._group:
                candidates = device.buffer((kernel.chips, step.batch, 2), fp32, "candidates")
                self._group.all_gather(best, candidates)
            chosen = device.buffer(step.batch, int32, NEXT_TOKENS)
            choose_token(space, candidates.permute(1, 0, 2), chosen)

    def _activation(self, name: str, width: int, dtype: Format = bf16) -> Tensor:
        rows = self._step.batch * self._step.tokens
        return self._kernel.device.buffer((rows, width), dtype, name)
