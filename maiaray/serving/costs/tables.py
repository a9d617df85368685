"""Which shapes are emulated for a step's costs, and what is read from each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from maiaray.kernels.attention import PREFILL_ROWS
from maiaray.models.narrowing import Narrowing
from maiaray.models.sharding import even_part
from maiaray.models.steps import SHORT_CONTEXTS, turns_and_lanes
from maiaray.models.tensors import count_parameters
from maiaray.serving.costs.attention import AttentionCosts
from maiaray.serving.costs.grid import Cost, Curve, Stairs, Surface, added
from maiaray.serving.costs.probes import Probes, usual_chunks
from maiaray.serving.costs.site import Site
from maiaray.serving.costs.steps import RowCosts, StageCosts, StepCosts
from maiaray.serving.work import work_of

Rows = tuple[int, ...]
"""By attention group."""

_MOST_ROWS = 1 << 30
_NOISY_ROWS_PER_EXPERT, _NOISY_LAYERS = 16, 4
_PRECEDING_TOKENS = (0, 512, 2048, 8192, 32768)
_NOTABLE_SHARE = 0.05
_LONG_CONTEXT = 32768
_SHORT_CHUNKS, _CROWD = (2, 32, 256), 4


class Tables:
    """Of any number of replicas. Those that are alike share theirs."""

    def __init__(self, probes_of: Callable[[Site], Probes]) -> None:
        self._probes_of = probes_of
        self.steps = cache(self._steps)
        self._rows, self._attention = cache(self._row_costs), cache(self._attention_costs)
        self._answers = cache(self._answer_costs)

    def _steps(self, site: Site) -> StepCosts:
        layout = site.parts[0].layout
        return StepCosts(
            [self._stage(site, number) for number in range(layout.pp)],
            partial(turns_and_lanes, site.config, layout, micro_batches=site.options.micro_batches),
            self._probes_of(site).launch_ns,
        )

    def _stage(self, site: Site, number: int) -> StageCosts:
        config, part = site.config, site.parts[0]
        layout, layers = part.layout, even_part(config.layers, part.layout.pp, number)
        first = part.chips[number * layout.stage_chips]
        stage = site.narrowed([part.at(first, pp=1)], site.faults)
        sparse = sum(map(config.is_sparse, layers))
        windowed = sum(layer in config.windowed for layer in layers)
        entered, entrance = stage, self._ends
        if number:
            entered = site.narrowed([part.at(first - layout.stage_chips, pp=2)], site.faults)
            entrance = self._handoff
        return StageCosts(
            [
                (count, [self._rows(stage, layer, lanes, True) for lanes in (1, 2)])
                for layer, count in ((self._dense, len(layers) - sparse), (self._sparse, sparse))
                if count
            ],
            [
                (count, self._attention(_attending(stage), kind))
                for kind, count in ((False, len(layers) - windowed), (True, windowed))
                if count
            ],
            [self._rows(entered, entrance, lanes, False) for lanes in (1, 2)],
            self._answers(_one_group(stage)) if number == layout.pp - 1 else None,
        )

    def _row_costs(
        self, site: Site, measure: Callable[[Site, int, Rows], Cost], lanes: int, fine: bool
    ) -> RowCosts:
        part = site.parts[0]
        groups, unit = part.layout.members, part.system.tensor.rows * lanes
        # Experts see the rows of all groups and choose among many, which evens the treads out.
        knots = list(_treads(unit) if fine and groups == 1 else _powers(2 if fine else 4))
        knots += [*_powers(2, unit)] * bool(fine and site.config.experts) + [2048] * (lanes > 1)

        def spread(rows: int) -> Rows:
            return tuple(len(even_part(rows, groups, group)) for group in range(groups))

        even = Curve(knots, lambda rows: measure(site, lanes, spread(rows)))
        lone = Curve(knots, lambda rows: measure(site, lanes, (rows,)))
        return RowCosts(even, lone, groups)

    def _ends(self, site: Site, lanes: int, rows: Rows) -> Cost:
        """What a step takes beside its launch and its layers, which all take the same."""
        probes = self._probes_of(site)
        one, two = (probes.layers(count, False, lanes, rows) for count in (1, 2))
        return added(added((-probes.launch_ns, 0), one, 2), two, -1)

    def _handoff(self, site: Site, lanes: int, rows: Rows) -> Cost:
        """What two layers take more in two stages than in one."""
        part = site.parts[0]
        one = site.narrowed([part.at(part.chips[0], pp=1)], site.faults)
        # With two stages, a pair of micro-batches would be two turns.
        rows = tuple(-(-each // lanes) for each in rows)
        apart, together = (self._probes_of(each).layers(2, False, 1, rows) for each in (site, one))
        return added(apart, together, -1)

    def _dense(self, site: Site, lanes: int, rows: Rows) -> Cost:
        return self._layer(site, lanes, rows, False, 1)

    def _sparse(self, site: Site, lanes: int, rows: Rows) -> Cost:
        experts = site.config.experts
        assert experts is not None
        few = sum(rows) * experts.router.chosen < _NOISY_ROWS_PER_EXPERT * experts.count
        return self._layer(site, lanes, rows, True, _NOISY_LAYERS if few else 1)

    def _layer(self, site: Site, lanes: int, rows: Rows, sparse: bool, count: int) -> Cost:
        """Without its attention."""
        probes = self._probes_of(site)
        whole = added(probes.layers(count, sparse, lanes, rows), (probes.launch_ns, 0), -1)
        ends = self._rows(site, self._ends, lanes, False).of(sum(rows), max(rows))
        layer = added((0, 0), added(whole, ends, -1), 1 / count)
        attention, beside_ns = self._attention(_attending(site), False), layer[0] / lanes
        works = [work_of(own) for own in usual_chunks(rows, len(rows))]
        for lane in range(lanes):
            groups = [
                attention.of(
                    w, -(-w.rows * lane // lanes), -(-w.rows * (lane + 1) // lanes), beside_ns
                )
                for w in works
            ]
            layer = added(layer, (max(ns for ns, _ in groups), sum(j for _, j in groups)), -1)
        return layer

    def _attention_costs(self, site: Site, windowed: bool) -> AttentionCosts:
        probes, config = self._probes_of(site), site.config
        measure, chip = partial(probes.attention, windowed), site.parts[0].system.chip
        longest = config.window if windowed else _MOST_ROWS
        edges = [edge for each in SHORT_CONTEXTS for edge in (each, each + 1)]
        contexts = [1, 2, *(min(each, longest) for each in (*_powers(2, start=128), *edges))]
        preceding = [min(each, longest) for each in (*_PRECEDING_TOKENS, *[longest] * windowed)]
        shape = max((each.shape for each in probes.deployment.chips), key=lambda s: s.kv_heads)
        dealt = probes.deployment.plan.paging.readers == 1 and chip.clusters % shape.kv_heads == 0
        queues = chip.clusters // shape.kv_heads if dealt else 1
        sharing = 1 if config.latent else max(group.size for group in shape.groups)

        def decodes(count: int) -> Curve:
            return Curve(contexts, partial(measure, count, 1))

        def prefills(count: int, tokens: int) -> Curve:
            return Curve(
                preceding,
                lambda start: added((0, 0), measure(count, tokens, start + tokens), 1 / count),
            )

        def pace(busy: int) -> Cost:
            return measure(queues, 1, *[_LONG_CONTEXT] * busy, *[1] * (queues - busy))

        return AttentionCosts(
            Surface([*range(1, chip.clusters), *_powers(2, start=chip.clusters)], decodes),
            Stairs(partial(prefills, 1)),
            Surface(_SHORT_CHUNKS, partial(prefills, _CROWD)),
            Curve(range(1, queues + 1), pace),
            queues,
            longest,
            chip.tiles_per_cluster * (PREFILL_ROWS // sharing),
        )

    def _answer_costs(self, site: Site) -> Curve:
        probes, config = self._probes_of(site), site.config
        knots = [*_powers(2, start=site.parts[0].system.tensor.rows), 1]
        if config.vocabulary * config.width > _NOTABLE_SHARE * count_parameters(config):
            knots = list(_treads(site.parts[0].system.tensor.rows))
        return Curve(knots, probes.answers)


def _one_group(site: Site) -> Site:
    part = site.parts[0]
    return site.narrowed([part.at(part.chips[0], ep=1)], site.faults)


def _attending(site: Site) -> Site:
    """Attention sends nothing and reads no weights. A slow chip counts wherever it is."""
    part = site.parts[0]
    slow = [
        replace(each, chip=(each.chip - part.chips[0]) % part.layout.tp)
        for each in site.faults
        if each.chip is not None
    ]
    options = replace(site.options, narrowing=Narrowing(kv=site.options.narrowing.kv))
    return replace(site, options=options, seed=0).narrowed([part.at(0, ep=1)], slow)


def _powers(factor: int, end: int = _MOST_ROWS, start: int = 1) -> Iterator[int]:
    while start <= end:
        yield start
        start *= factor


def _treads(unit: int) -> Iterator[int]:
    """Both ends of each run of rows that a multiply pads alike. Tilings are coarser for more."""
    rows = 0
    while rows < _MOST_ROWS:
        yield rows + 1
        rows += next((each for each in _powers(2, start=unit) if rows < 12 * each), rows)
        yield rows
