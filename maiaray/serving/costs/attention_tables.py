"""Which shapes are emulated for attention's costs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from maiaray.kernels.attention import LEAST_KEYS
from maiaray.models.layers.step import SHORT_CONTEXTS
from maiaray.models.spec.layer import LayerSpec
from maiaray.models.spec.quantisation import Quantisation
from maiaray.serving.costs.attention import AttentionCosts, DecodeCosts, PrefillCosts
from maiaray.serving.costs.cost_key import CostKey
from maiaray.serving.costs.grid import Cost, Curve, Stairs, Surface, added
from maiaray.serving.costs.knots import MOST, powers
from maiaray.serving.costs.profiler import Profiler

_PRECEDING_TOKENS = (0, 512, 2048, 8192, 32768)
_LONG_CONTEXT = 32768


def attending(site: CostKey) -> CostKey:
    """Attention sends nothing and reads no weights. A slow chip counts wherever it is."""
    part = site.parts[0]
    slow = [
        replace(each, chip=(each.chip - part.chips[0]) % part.layout.tp)
        for each in site.faults
        if each.chip is not None
    ]
    options = replace(site.options, quantisation=Quantisation(kv=site.options.quantisation.kv))
    return replace(site, options=options, seed=0).narrowed(
        [part.at(0, ep=1, weights=None, activations=None)], slow
    )


def attention_costs(probes: Profiler, layer: LayerSpec) -> AttentionCosts:
    assert layer.cache
    window, storages = (
        layer.cache.window or MOST,
        [n.storage for n in probes.site.config.cache_groups],
    )
    group = storages.index(layer.cache.storage)
    heads = max(each.shape.kv_heads(group) for each in probes.deployment.chips)
    brief, long = (partial(probes.attention, layer, each) for each in (True, False))
    whole, readers = (
        _decodes(probes, brief, heads, window, 1),
        probes.deployment.plan.paging.readers,
    )
    near = _decodes(probes, long, heads, window, readers) if readers > 1 else whole
    prefills = _prefills(probes, long, heads, window, probes.prefill_span(group))
    return AttentionCosts(whole, near, prefills, window)


def _decodes(
    probes: Profiler, measure: Callable[..., Cost], heads: int, window: int, readers: int
) -> DecodeCosts:
    """`readers` clusters share each."""
    chip = probes.site.parts[0].system.chip
    queues = chip.clusters // heads if readers == 1 and chip.clusters % heads == 0 else 1
    ample = min(LEAST_KEYS * chip.tiles_per_cluster * readers, window)
    edges = [edge for each in SHORT_CONTEXTS for edge in (each, each + 1)]
    knots = [
        *powers(2, LEAST_KEYS),
        *powers(2, 3 * _LONG_CONTEXT // 8, 3 * _LONG_CONTEXT),
        *edges,
        ample,
    ]
    contexts = [1, 2, *(min(each, window) for each in knots)]
    counts = [*range(1, chip.clusters), *powers(2, chip.clusters)]

    def by_context(longest: int, count: int) -> Curve:
        return Curve(contexts, lambda context: measure(count, 1, (context,), max(longest, context)))

    def pace(busy: int) -> Cost:
        return measure(queues, 1, (_LONG_CONTEXT,) * busy + (1,) * (queues - busy), _LONG_CONTEXT)

    even, spread = (Surface(counts, partial(by_context, longest)) for longest in (0, ample))
    return DecodeCosts(even, spread, Curve(range(1, queues + 1), pace), queues, ample)


def _prefills(
    probes: Profiler, measure: Callable[..., Cost], heads: int, window: int, span: int
) -> PrefillCosts:
    # Without a span, all clusters work on each chunk.
    clusters, heads = (probes.site.parts[0].system.chip.clusters, heads) if span else (1, 1)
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
