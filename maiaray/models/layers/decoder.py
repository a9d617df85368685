"""One step of a decoder's stage, as one chip program."""

from maiaray.lang import Int
from maiaray.models.layers.attention import CachedAttention, GroupedAttention
from maiaray.models.layers.context import Block, LayerContext
from maiaray.models.layers.embedding import Entrance
from maiaray.models.layers.kv_transfer import Sender
from maiaray.models.layers.lm_head import Exit
from maiaray.models.layers.mla import LatentAttention
from maiaray.models.layers.mlp import FeedForward
from maiaray.models.layers.moe import ExpertTables, MixtureOfExperts
from maiaray.models.layers.parallel import SideBySide
from maiaray.models.layers.residual import Residual


def write_step(stage: LayerContext) -> None:
    Decoder(stage).write()


def write_attention(stage: LayerContext) -> None:
    """Only that part of the first layer."""
    _attention_of(stage, None).attend(stage.lane(0), 0)


def write_answers(stage: LayerContext) -> None:
    """Only what follows the last layer."""
    Exit(stage).answer(stage.lane(0))


def _attention_of(stage: LayerContext, sender: Sender | None) -> CachedAttention:
    return (LatentAttention if stage.config.latent else GroupedAttention)(stage, sender)


class Decoder:
    """Each half of a layer ends in a sum over the attention group, and the norm of the next half.

    With two lanes, each lane's sum is written into the middle of the other's block. Its messages
    then travel while that computes.
    """

    def __init__(self, stage: LayerContext) -> None:
        self._stage, lanes, sparse = stage, range(stage.step.lanes), stage.shape.sparse
        sender = Sender(stage) if stage.step.handed.messages else None
        attention: list[Block] = [_attention_of(stage, sender) for _ in lanes]
        feed_forward: dict[bool | None, list[Block]] = {}
        if not all(sparse):
            feed_forward[False] = [FeedForward(stage) for _ in lanes]
        if any(sparse):
            tables = ExpertTables.of(stage)
            feed_forward[True] = [MixtureOfExperts(stage, tables) for _ in lanes]
        self._halves: list[dict[bool | None, list[Block]]] = []
        """Each lane's block, by whether the layer is sparse; None is for any layer."""
        for first, *others in stage.config.layer:
            if not others:
                self._halves.append(
                    {None: attention} if first.block == "attention" else feed_forward
                )
                continue
            way = 1 if first.block == "attention" else -1
            self._halves.append(
                {
                    kind: [
                        SideBySide(stage, *pair[::way])
                        for pair in zip(attention, blocks, strict=True)
                    ]
                    for kind, blocks in feed_forward.items()
                }
            )

    def write(self) -> None:
        stage, kernel, step = self._stage, self._stage.kernel, self._stage.step
        entrance, way_out, layers = Entrance(stage), Exit(stage), len(stage.shape.sparse)
        for turn in kernel.loop(step.turns):
            with kernel.operation("read counts", turn):
                lanes = [stage.lane(turn * step.lanes + each) for each in range(step.lanes)]
            streams = [Residual(stage, lane) for lane in lanes]
            for stream in streams:
                entrance.enter(stream)
            for layer in kernel.loop(layers):
                for half, choices in enumerate(self._halves):
                    for sparse, blocks in choices.items():
                        with stage.when(
                            sparse is None or stage.by_layer(stage.shape.sparse, layer) == sparse
                        ):
                            self._half(blocks, streams, layer, half)
            way_out.leave(streams[0])
            for stream in streams[1:]:
                stream.begin_sum(layers, 0)
                stream.end_sum(layers, 0)
                way_out.leave(stream)

    def _half(self, blocks: list[Block], streams: list[Residual], layer: Int, half: int) -> None:
        """The first lane comes normed and leaves normed. A second is one sum behind."""
        ahead, first = streams[0], blocks[0]
        first.begin(ahead.lane, layer)
        if len(streams) == 1:
            first.work(ahead.lane, layer)
            first.finish(ahead.lane, layer)
            ahead.begin_sum(layer, half + 1)
            ahead.end_sum(layer, half + 1)
            return
        behind, second, summing = streams[1], blocks[1], half or layer > 0
        with self._stage.when(summing):
            behind.begin_sum(layer, half)
        if not first.exchanges:
            first.work(ahead.lane, layer)
            first.finish(ahead.lane, layer)
        with self._stage.when(summing):
            behind.end_sum(layer, half)
        second.begin(behind.lane, layer)
        if first.exchanges:
            first.work(ahead.lane, layer)
            second.work(behind.lane, layer)
            first.finish(ahead.lane, layer)
        ahead.begin_sum(layer, half + 1)
        if not first.exchanges:
            second.work(behind.lane, layer)
        second.finish(behind.lane, layer)
        ahead.end_sum(layer, half + 1)
