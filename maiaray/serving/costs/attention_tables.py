"""Which shapes are emulated for attention's costs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from maiaray.kernels.attention import LEAST_KEYS
from maiaray.models.spec.layer import LayerSpec
from maiaray.models.spec.quantisation import Quantisation
from maiaray.models.stage.step import SHORT_CONTEXTS
from maiaray.serving.costs.attention import AttentionCosts, DecodeCosts, PrefillCosts
from maiaray.serving.costs.cost_key import CostKey
from maiaray.serving.costs.grid import Cost, Curve, Stairs, Surface, added
from maiaray.serving.costs.knots import MOST, powers
from maiaray.serving.costs.profiler import Profiler

_PRECEDING_TOKENS = (0, 512, 2048, 8192, 32768)
_LONG_CONTEXT = 32768


def attending(key: CostKey) -> CostKey:
    """Attention sends nothing and reads no weights. A slow chip counts wherever it is."""
    replica = key.replicas[0]
    slow = [
        replace(each, chip=(each.chip - replica.chips[0]) % replica.layout.tp)
        for each in key.faults
        if each.chip is not None
    ]
    options = replace(key.options, quantisation=Quantisation(kv=key.options.quantisation.kv))
    return replace(key, options=options, seed=0).restricted(
        [replica.at(0, ep=1, weights=None, activations=None)], slow
    )


def attention_costs(profiler: Profiler, layer: LayerSpec) -> AttentionCosts:
    assert layer.cache
    window = min(layer.cache.kept(MOST) + 1, MOST)
    group = [each.storage for each in profiler.key.config.cache_groups].index(layer.cache.storage)
    heads = max(each.shape.kv_heads(group) for each in profiler.deployment.chips)
    brief, long = (partial(profiler.attention, layer, each) for each in (True, False))
    whole = _decodes(profiler, brief, heads, window, 1)
    readers = profiler.deployment.plan.paging.readers
    near = _decodes(profiler, long, heads, window, readers) if readers > 1 else whole
    prefills = _prefills(profiler, long, heads, window, profiler.prefill_span(group))
    return AttentionCosts(whole, near, prefills, window)


def _decodes(
    profiler: Profiler, measure: Callable[..., Cost], heads: int, window: int, readers: int
) -> DecodeCosts:
    """`readers` clusters share each decode."""
    chip = profiler.key.replicas[0].system.chip
    queues = chip.clusters // heads if readers == 1 and chip.clusters % heads == 0 else 1
    ample = min(LEAST_KEYS * chip.tiles_per_cluster * readers, window)
    edges = [edge for each in SHORT_CONTEXTS for edge in (each, each + 1)]
    long = powers(2, 3 * _LONG_CONTEXT // 8, 3 * _LONG_CONTEXT)
    contexts = [1, 2, *(min(n, window) for n in (*powers(2, LEAST_KEYS), *long, *edges, ample))]
    counts = [*range(1, chip.clusters), *powers(2, chip.clusters)]

    def by_context(longest: int, count: int) -> Curve:
        return Curve(contexts, lambda context: measure(count, 1, (context,), max(longest, context)))

    def pace(busy: int) -> Cost:
        return measure(queues, 1, (_LONG_CONTEXT,) * busy + (1,) * (queues - busy), _LONG_CONTEXT)

    even, spread = (Surface(counts, partial(by_context, longest)) for longest in (0, ample))
    return DecodeCosts(even, spread, Curve(range(1, queues + 1), pace), queues, ample)


def _prefills(
    profiler: Profiler, measure: Callable[..., Cost], heads: int, window: int, span: int
) -> PrefillCosts:
    # Without a span, all clusters work on each chunk.
    clusters, heads = (profiler.key.replicas[0].system.chip.clusters, heads) if span else (1, 1)
    # So many chunks give each cluster the same number of pieces.
    count = clusters // math.gcd(clusters, heads)
    preceding = [min(each, window) for each in (*_PRECEDING_TOKENS, *[window] * (window < MOST))]

    def start(_: int) -> Cost:
        once, twice = (measure(n * count, span or 2, (span or 2,), 1) for n in (1, 2))
        return 2 * once[0] - twice[0], 0

    def piece(tokens: int, before: int) -> Cost:
        time_ns, energy_j = added(measure(count, tokens, (before + tokens,), 1), start(0), -1)
        return time_ns * clusters / (count * heads), energy_j / (count * heads)

    pieces = Stairs(lambda tokens: Curve(preceding, partial(piece, tokens)), span or MOST)
    return PrefillCosts(pieces, Curve((0, 1), start), clusters, heads, span)
