"""Scaled dot-product attention."""

from maiaray.errors import ProgramError
from maiaray.kernels.attention import Attention, HeadGroups
from maiaray.kernels.broadcast import copy_blocks, map_blocks, viewed
from maiaray.kernels.caches import Contiguous
from maiaray.kernels.decode_attention import Decodes, decode_attention
from maiaray.kernels.prefill_attention import prefill_attention
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.workspace import nth
from maiaray.lang import Format, Int, Tensor, bf16, fp32, high
from maiaray.operators.context import Context, float_format, joint_shape, shape_of
from maiaray.operators.norms import softmax
from maiaray.operators.products import matmul


def attention(
    context: Context,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(queries @ keys.T * scale + mask) @ values`, each (batch, heads, tokens, width).

    Consecutive query heads share a KV head. With `causal`, the queries are the last tokens of the
    keys. The number of keys may be a run-time integer.
    """
    shapes = [shape_of(queries), *(shape_of(_sample(each)) for each in (keys, values))]
    if (
        any(len(shape) != 4 or not all(shape) for shape in shapes)
        or len({shape[0] for shape in shapes}) > 1
        or shapes[0][1] % shapes[1][1]
        or shapes[0][3] != shapes[1][3]
        or shapes[1][1] != shapes[2][1]
        or not isinstance(keys.shape[2] - values.shape[2], int)
        or keys.shape[2] != values.shape[2]
    ):
        raise ProgramError(
            f"queries {queries.shape}, keys {keys.shape} and values {values.shape} are not "
            "(batch, heads, tokens, width) with a whole number of query heads to a KV head."
        )
    (batch, heads, tokens, width), kv_heads = shapes[0], shapes[1][1]
    if causal and (mask is not None or high(keys.shape[2] < tokens)):
        raise ProgramError("`causal` takes no mask, and needs at least as many keys as queries.")
    out = context.result((*shapes[0][:3], shapes[2][3]), float_format(queries), dtype, out)
    scale = width**-0.5 if scale is None else scale
    if mask is not None:
        _through_hbm(context, queries, keys, values, mask, scale, out)
        return out
    queries, keys, values = (
        each if each.dtype.tensor_class and each.dtype.group == 1 else context.copied(each, bf16)
        for each in (queries, keys, values)
    )
    groups, length = [HeadGroups(0, 0, kv_heads, heads // kv_heads)], keys.shape[2]

    def sequence_at(sequence: Int) -> tuple[slice, Contiguous, Int]:
        return nth(sequence, 1), Contiguous(keys[sequence], values[sequence]), length

    space, kind = context.space, Attention(groups, sequence_at(0)[1].entry(), Scoring(scale))
    if tokens == 1:
        packed = viewed(out, batch * heads, shapes[2][3]) is not None
        target = out if packed else context.scratch(shape_of(out), out.dtype)
        result = target.reshape(batch, heads, shapes[2][3])
        decode_attention(
            space, kind, queries[:, :, 0], Decodes(batch, sequence_at, length), [result]
        )
        if not packed:
            copy_blocks(space, target, out)
        return out
    for each in space.kernel.loop(batch):
        query, result = queries[each].permute(1, 0, 2), out[each].permute(1, 0, 2)
        prefill_attention(
            space, kind, query, *sequence_at(each)[1:], [result], causal=causal, sequence=each
        )
    return out


def _sample(cache: Tensor) -> Tensor:
    """A tensor like the cache with a fixed number of tokens: 1 if it always has some, else 0."""
    if not isinstance(cache, Tensor) or len(cache.shape) != 4:
        return cache
    return cache[:, :, :0] if high(cache.shape[2] < 1) else cache[:, :, 0, None]


def _through_hbm(
    context: Context,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    """The textbook way, with every score written out."""
    (batch, heads, tokens, width), (_, kv_heads, length, _) = shape_of(queries), shape_of(keys)
    shape, grouped = (batch, heads, tokens, length), (batch, kv_heads, heads // kv_heads * tokens)
    if joint_shape([shape, shape_of(mask)]) != shape:
        raise ProgramError(f"a mask of shape {mask.shape} does not stretch to {shape}.")
    scores, shifted = context.scratch(shape, fp32), context.scratch(shape, fp32)
    weights = context.scratch(shape, bf16)
    by_group = context.reshaped(queries, *grouped, width)
    matmul(context, by_group, keys, transposed=True, out=scores.reshape(*grouped, length))
    map_blocks(context.space, lambda score, added: score * scale + added, [scores, mask], [shifted])
    softmax(context, shifted, out=weights)
    direct = viewed(out, *grouped, shape_of(out)[3])
    target = direct or context.scratch((*grouped, shape_of(out)[3]), out.dtype)
    matmul(context, weights.reshape(*grouped, length), values, out=target)
    if direct is None:
        copy_blocks(context.space, target.reshape(*out.shape), out)
