"""Which shapes are emulated for a step's costs, and what is read from each."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from maiaray.models.parallel.sharding import even_part
from maiaray.models.spec.layer import LayerSpec
from maiaray.models.stage.step import turns_and_lanes
from maiaray.serving.costs.attention import AttentionCosts
from maiaray.serving.costs.attention_tables import attending, attention_costs
from maiaray.serving.costs.cost_key import CostKey
from maiaray.serving.costs.grid import Cost, Curve, added
from maiaray.serving.costs.knots import padding_edges, powers
from maiaray.serving.costs.profiler import Profiler, usual_chunks
from maiaray.serving.costs.step_shape import shape_of_chunks
from maiaray.serving.costs.steps import RowCosts, StageCosts, StepCosts, edge

Rows = tuple[int, ...]
"""By data-parallel rank."""

_NOISY_LAYERS = 4
_LOSSY_ROWS, _LOSSY_LAYERS = 512, 16
"""A small step loses a packet only now and then, so its mean takes more layers."""
_NOTABLE_SHARE = 0.05


class StepTables:
    """The step costs of any number of replicas. Equal replicas share theirs."""

    def __init__(self, profiler_of: Callable[[CostKey], Profiler]) -> None:
        self._profiler_of = profiler_of
        self.steps = cache(self._steps)
        self._rows, self._attention = cache(self._row_costs), cache(self._attention_costs)
        self._answers = cache(self._answer_costs)
        self._attending = cache(lambda key, layer: self._attention(attending(key), layer))
        self._layer_measure = cache(lambda layer: partial(self._layer, layer))

    def _steps(self, key: CostKey) -> StepCosts:
        layout = key.replicas[0].layout
        return StepCosts(
            [self._stage(key, number) for number in range(layout.pp)],
            partial(turns_and_lanes, key.config, layout, micro_batches=key.options.micro_batches),
            self._profiler_of(key).launch_ns,
        )

    def _stage(self, key: CostKey, number: int) -> StageCosts:
        config, replica = key.config, key.replicas[0]
        layout, own = replica.layout, even_part(len(config.layers), replica.layout.pp, number)
        layers = config.layers[own.start : own.stop]
        first = replica.chips[number * layout.stage_chips]
        stage = key.restricted([replica.at(first, pp=1)], key.faults)
        entered, entrance = stage, self._ends
        if number:
            entered = key.restricted([replica.at(first - layout.stage_chips, pp=2)], key.faults)
            entrance = self._handoff
        return StageCosts(
            [
                (count, [self._rows(stage, self._layer_measure(kind), n, True) for n in (1, 2)])
                for kind, count in Counter(each.cost_key for each in layers).items()
            ],
            [
                (count, self._attending(stage, kind))
                for kind, count in Counter(map(config.without_experts, layers)).items()
            ],
            [self._rows(entered, entrance, lanes, False) for lanes in (1, 2)],
            self._answers(_one_group(stage)) if number == layout.pp - 1 else None,
        )

    def _row_costs(
        self, key: CostKey, measure: Callable[[CostKey, int, Rows], Cost], lanes: int, fine: bool
    ) -> RowCosts:
        replica = key.replicas[0]
        groups, unit = replica.layout.dp, replica.system.tensor.rows * lanes
        # Experts share out the rows of all ranks, which smooths out the steps that padding makes.
        knots = list(padding_edges(unit) if fine and groups == 1 else powers(2 if fine else 4))
        knots += [*powers(2, end=unit), unit * 3 // 4] * fine + [2048] * (lanes > 1)

        def spread(rows: int) -> Rows:
            return tuple(len(even_part(rows, groups, group)) for group in range(groups))

        even = Curve(knots, lambda rows: measure(key, lanes, spread(rows)))
        lone = Curve(knots, lambda rows: measure(key, lanes, (rows,)))
        return RowCosts(even, lone, groups)

    def _ends(self, key: CostKey, lanes: int, rows: Rows) -> Cost:
        """What a step takes beside its launch and its layers, which all take the same."""
        profiler = self._profiler_of(key)
        one, two = (
            profiler.layers(count, profiler.dense_layer, lanes, rows)[:2] for count in (1, 2)
        )
        return added(added((-profiler.launch_ns, 0), one, 2), two, -1)

    def _handoff(self, key: CostKey, lanes: int, rows: Rows) -> Cost:
        """What two layers take more in two stages than in one."""
        replica = key.replicas[0]
        one = key.restricted([replica.at(replica.chips[0], pp=1)], key.faults)
        # With two stages, a pair of micro-batches would be two turns.
        rows = tuple(-(-each // lanes) for each in rows)
        both = map(self._profiler_of, (key, one))
        apart, together = (each.layers(2, each.dense_layer, 1, rows)[:2] for each in both)
        return added(apart, together, -1)

    def _layer(self, spec: LayerSpec, key: CostKey, lanes: int, rows: Rows) -> Cost:
        """The mean of a few such layers, without attention. They overlap, so one more is run."""
        profiler, attended = self._profiler_of(key), key.config.without_experts(spec)
        count = _NOISY_LAYERS if spec.time_varies(sum(rows)) else 1
        if key.loses_packets:
            count = max(count, min(_LOSSY_ROWS // sum(rows), _LOSSY_LAYERS))
        _, energy_j, time_ns = profiler.layers(count + 1, spec, lanes, rows)
        ends = self._rows(key, self._ends, lanes, False).of(sum(rows), max(rows))
        layer = time_ns / count, (energy_j - ends[1]) / (count + 1)
        attention, beside_ns = self._attending(key, attended), layer[0] / lanes
        works = [shape_of_chunks(own) for own in usual_chunks(rows, len(rows))]
        longest = max(min(work.longest, edge(work, 1, lanes)) for work in works)
        for lane in range(lanes):
            spans = [(w, edge(w, lane, lanes), edge(w, lane + 1, lanes)) for w in works]
            groups = [attention.of(*each, longest, True, beside_ns) for each in spans]
            layer = added(layer, (max(ns for ns, _ in groups), sum(j for _, j in groups)), -1)
        return layer

    def _attention_costs(self, key: CostKey, layer: LayerSpec) -> AttentionCosts:
        return attention_costs(self._profiler_of(key), layer)

    def _answer_costs(self, key: CostKey) -> Curve:
        profiler, config = self._profiler_of(key), key.config
        knots = [*powers(2, start=key.replicas[0].system.tensor.rows), 1]
        if config.vocabulary * config.width > _NOTABLE_SHARE * config.parameters:
            knots = list(padding_edges(key.replicas[0].system.tensor.rows))
        return Curve(knots, profiler.answers)


def _one_group(key: CostKey) -> CostKey:
    replica = key.replicas[0]
    return key.restricted([replica.at(replica.chips[0], ep=1)], key.faults)
