"""Which shapes are emulated for a step's costs, and what is read from each."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from maiaray.models.layers.step import turns_and_lanes
from maiaray.models.parallel.sharding import even_part
from maiaray.models.spec.layer import LayerSpec
from maiaray.serving.costs.attention import AttentionCosts
from maiaray.serving.costs.attention_tables import attending, attention_costs
from maiaray.serving.costs.cost_key import CostKey
from maiaray.serving.costs.grid import Cost, Curve, added
from maiaray.serving.costs.knots import powers, treads
from maiaray.serving.costs.profiler import Profiler, usual_chunks
from maiaray.serving.costs.step_shape import work_of
from maiaray.serving.costs.steps import RowCosts, StageCosts, StepCosts, edge

Rows = tuple[int, ...]
"""By attention group."""

_NOISY_ROWS_PER_EXPERT, _NOISY_LAYERS = 16, 4
_LOSSY_ROWS, _LOSSY_LAYERS = 512, 16
"""A small step loses a packet only now and then, so its mean takes more layers."""
_NOTABLE_SHARE = 0.05


class Tables:
    """Of any number of replicas. Those that are alike share theirs."""

    def __init__(self, probes_of: Callable[[CostKey], Profiler]) -> None:
        self._probes_of = probes_of
        self.steps = cache(self._steps)
        self._rows, self._attention = cache(self._row_costs), cache(self._attention_costs)
        self._answers = cache(self._answer_costs)
        self._attending = cache(lambda site, layer: self._attention(attending(site), layer))
        self._layer_measure = cache(lambda layer: partial(self._layer, layer))

    def _steps(self, site: CostKey) -> StepCosts:
        layout = site.parts[0].layout
        return StepCosts(
            [self._stage(site, number) for number in range(layout.pp)],
            partial(turns_and_lanes, site.config, layout, micro_batches=site.options.micro_batches),
            self._probes_of(site).launch_ns,
        )

    def _stage(self, site: CostKey, number: int) -> StageCosts:
        config, part = site.config, site.parts[0]
        layout, own = part.layout, even_part(len(config.layers), part.layout.pp, number)
        layers = config.layers[own.start : own.stop]
        first = part.chips[number * layout.stage_chips]
        stage = site.narrowed([part.at(first, pp=1)], site.faults)
        entered, entrance = stage, self._ends
        if number:
            entered = site.narrowed([part.at(first - layout.stage_chips, pp=2)], site.faults)
            entrance = self._handoff
        return StageCosts(
            [
                (count, [self._rows(stage, self._layer_measure(key), n, True) for n in (1, 2)])
                for key, count in Counter(each.cost_key for each in layers).items()
            ],
            [
                (count, self._attending(stage, key))
                for key, count in Counter(map(config.without_experts, layers)).items()
            ],
            [self._rows(entered, entrance, lanes, False) for lanes in (1, 2)],
            self._answers(_one_group(stage)) if number == layout.pp - 1 else None,
        )

    def _row_costs(
        self, site: CostKey, measure: Callable[[CostKey, int, Rows], Cost], lanes: int, fine: bool
    ) -> RowCosts:
        part = site.parts[0]
        groups, unit = part.layout.members, part.system.tensor.rows * lanes
        # Experts see the rows of all groups and choose among many, which evens the treads out.
        knots = list(treads(unit) if fine and groups == 1 else powers(2 if fine else 4))
        knots += [*powers(2, end=unit), unit * 3 // 4] * fine + [2048] * (lanes > 1)

        def spread(rows: int) -> Rows:
            return tuple(len(even_part(rows, groups, group)) for group in range(groups))

        even = Curve(knots, lambda rows: measure(site, lanes, spread(rows)))
        lone = Curve(knots, lambda rows: measure(site, lanes, (rows,)))
        return RowCosts(even, lone, groups)

    def _ends(self, site: CostKey, lanes: int, rows: Rows) -> Cost:
        """What a step takes beside its launch and its layers, which all take the same."""
        probes = self._probes_of(site)
        one, two = (probes.layers(count, probes.dense_layer, lanes, rows)[:2] for count in (1, 2))
        return added(added((-probes.launch_ns, 0), one, 2), two, -1)

    def _handoff(self, site: CostKey, lanes: int, rows: Rows) -> Cost:
        """What two layers take more in two stages than in one."""
        part = site.parts[0]
        one = site.narrowed([part.at(part.chips[0], pp=1)], site.faults)
        # With two stages, a pair of micro-batches would be two turns.
        rows = tuple(-(-each // lanes) for each in rows)
        both = map(self._probes_of, (site, one))
        apart, together = (each.layers(2, each.dense_layer, 1, rows)[:2] for each in both)
        return added(apart, together, -1)

    def _layer(self, spec: LayerSpec, site: CostKey, lanes: int, rows: Rows) -> Cost:
        """The mean of a few, without attention. Each overlaps the next, so one more is run."""
        probes, count, attended = self._probes_of(site), 1, site.config.without_experts(spec)
        if experts := spec.experts:
            few = sum(rows) * experts.router.chosen < _NOISY_ROWS_PER_EXPERT * experts.count
            count = _NOISY_LAYERS if few else 1
        if site.loses_packets:
            count = max(count, min(_LOSSY_ROWS // sum(rows), _LOSSY_LAYERS))
        _, energy_j, time_ns = probes.layers(count + 1, spec, lanes, rows)
        ends = self._rows(site, self._ends, lanes, False).of(sum(rows), max(rows))
        layer = time_ns / count, (energy_j - ends[1]) / (count + 1)
        attention, beside_ns = self._attending(site, attended), layer[0] / lanes
        works = [work_of(own) for own in usual_chunks(rows, len(rows))]
        longest = max(min(work.longest, edge(work, 1, lanes)) for work in works)
        for lane in range(lanes):
            spans = [(w, edge(w, lane, lanes), edge(w, lane + 1, lanes)) for w in works]
            groups = [attention.of(*each, longest, True, beside_ns) for each in spans]
            layer = added(layer, (max(ns for ns, _ in groups), sum(j for _, j in groups)), -1)
        return layer

    def _attention_costs(self, site: CostKey, layer: LayerSpec) -> AttentionCosts:
        return attention_costs(self._probes_of(site), layer)

    def _answer_costs(self, site: CostKey) -> Curve:
        probes, config = self._probes_of(site), site.config
        knots = [*powers(2, start=site.parts[0].system.tensor.rows), 1]
        if config.vocabulary * config.width > _NOTABLE_SHARE * config.parameters:
            knots = list(treads(site.parts[0].system.tensor.rows))
        return Curve(knots, probes.answers)


def _one_group(site: CostKey) -> CostKey:
    part = site.parts[0]
    return site.narrowed([part.at(part.chips[0], ep=1)], site.faults)
