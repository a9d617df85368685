"""How a family, shipped or a user's, puts blocks together into a model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from maiaray.kernels.routing import Router
from maiaray.models.families.config import (
    MOST_EXPERTS,
    MOST_HEAD_DIM,
    MOST_VOCABULARY,
    MOST_WIDTH,
    Config,
)
from maiaray.models.layers.attention import GroupedAttention
from maiaray.models.layers.mlp import Mlp
from maiaray.models.layers.moe import MixtureOfExperts
from maiaray.models.spec.generation_config import read_end_tokens
from maiaray.models.spec.layer import BlockSpec, LayerSpec
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.norms import Function, Norm, RootMeanSquare, rms_norm
from maiaray.models.spec.quantisation import read_quantisation
from maiaray.models.spec.rope import Rope
from maiaray.models.spec.tensors import LAYER, Linear

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _Form:
    """Whatever is None, but for the two norms, is as in the family that the model is like."""

    before: Norm | None
    after: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(_Form):
    query: Linear | None = None
    key: Linear | None = None
    value: Linear | None = None
    output: Linear | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    head_norms: Sequence[Norm] | None = None
    rope: Rope | None = None
    interleaved: bool = False
    scale: float | None = None
    scores: Function | None = None
    sinks: str | None = None
    window: int | None = None
    windowed_layers: Collection[int] | None = None


@dataclass(frozen=True, kw_only=True)
class FeedForward(_Form):
    """With an `up` and no `gate`, it is not gated."""

    gate: Linear | None = None
    up: Linear | None = None
    down: Linear | None = None
    activation: Function | None = None
    width: int | None = None


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    count: int
    chosen: int
    router: Linear | None = None
    normalised: bool = True


@dataclass(frozen=True)
class Parallel:
    attention: Attention
    feed_forward: FeedForward


Layer = Sequence[Attention | FeedForward | BlockSpec] | Parallel
"""Any kind of block in models/layers/ may also be given as it is."""


def decoder(
    config: Config,
    layer: Layer | None = None,
    *,
    layers: Sequence[Layer] | None = None,
    like: str | None = None,
    embedding: Linear | None = None,
    positions: Linear | None = None,
    final_norm: Norm | None = None,
    output_head: Linear | None = None,
    embedding_gain: float | None = None,
    residual_gain: float | None = None,
    layer_scale: str | None = None,
    logit_gain: float | None = None,
    logits: Function | None = None,
    unused: Sequence[str] = (),
) -> ModelSpec:
    """The plain decoder of `config`'s sizes, or the shipped family `like`, with these changes."""
    _checked("decoder's first argument", config, Config)
    if like is not None and like not in config.shipped:
        raise ValueError(f"`like` is one of {', '.join(config.shipped)}; not {like!r}.")
    base = config.shipped[like].read(replace(config, adopt=None)) if like else _plain(config)
    builder, count = _Builder(config, base), len(base.layers)
    if layers is not None and (layer is not None or len(layers) != count):
        raise ValueError(f"give `layer`, or else `layers` with one for each of the {count}.")
    built = builder.layers(layers or [layer] * count, _checked("`layer_scale`", layer_scale, str))
    tables = _linears(embedding=embedding, positions=positions)
    if any(each.bias or each.transposed for each in tables.values()):
        raise ValueError("`embedding` and `positions` are tables, without bias or transposing.")
    model = _changed(
        base,
        family=config.fields.text("model_type", "") or like,
        layers=built,
        has_windows=any(each.cache and each.cache.window for each in built),
        embedding=embedding,
        position_table=positions,
        positions=positions and base.max_context,
        final_norm=builder.norm("final_norm", final_norm),
        **_linears(output_head=output_head),
        embedding_gain=_number("embedding_gain", embedding_gain),
        residual_gain=_number("residual_gain", residual_gain),
        logit_gain=_number("logit_gain", logit_gain),
        logits=builder.function("logits", logits),
        unused=(*base.unused, *([unused] if isinstance(unused, str) else unused)),
    )
    # Goes through every kind of tensor, and so refuses a split that does not add up.
    list(replace(model, layers=tuple(dict.fromkeys(built))).sources(experts=1))
    return model


def _plain(config: Config) -> ModelSpec:
    """Its layers are empty, since a family may have no use for the sizes of Llama's blocks."""
    return ModelSpec(
        family="",
        layers=(LayerSpec(()),) * config.layers,
        width=config.width,
        vocabulary=config.fields.count("vocab_size", MOST_VOCABULARY),
        max_context=config.max_context,
        tied_embeddings=config.flag("tie_word_embeddings"),
        final_norm=rms_norm("model.norm", config.epsilon),
        end_tokens=read_end_tokens(config.fields),
        quantisation=read_quantisation(config.fields),
    )


def usual_norms(config: Config) -> list[Norm]:
    """Llama's, before attention and before the feed-forward block."""
    return [rms_norm(f"{LAYER}.{n}_layernorm", config.epsilon) for n in ("input", "post_attention")]


class _Builder:
    def __init__(self, config: Config, base: ModelSpec) -> None:
        self._config, self._base = config, base
        self._blocks: dict[tuple[int, int, bool], BlockSpec] = {}

    def function(self, what: str, function: Function | None) -> Function | None:
        # The shipped norm stays recognisable, since a user's kernel may replace it.
        if function is None or isinstance(function, RootMeanSquare):
            return function
        if not callable(function):
            raise TypeError(f"`{what}` is a function, not {function!r}.")
        return self._config.adopt(function) if self._config.adopt else function

    def norm(self, what: str, norm: Norm | None) -> Norm | None:
        _checked(f"`{what}`", norm, Norm)
        function = norm and self.function(what, norm.function)
        return Norm(function, *norm.tensors) if norm and function else None

    def layers(self, forms: Sequence[Layer | None], scale: str | None) -> tuple[LayerSpec, ...]:
        built = (self._layer(each, number, scale) for number, each in enumerate(forms))
        distinct: dict[LayerSpec, LayerSpec] = {}
        layers = tuple(distinct.setdefault(each, each) for each in built)
        if len({len(each.sums) for each in distinct}) > 1:
            raise ValueError("either all layers are Parallel, or none.")
        if len({each.experts for each in distinct} - {None}) > 1:
            raise ValueError("all Experts have the same `count`, `chosen` and `normalised`.")
        return layers

    @cached_property
    def _usual_layer(self) -> Layer:
        first, second = usual_norms(self._config)
        return [Attention(before=first), FeedForward(before=second)]

    def _layer(self, layer: Layer | None, number: int, scale: str | None) -> LayerSpec:
        usual, parallel = self._base.layers[number], isinstance(layer, Parallel)
        if layer is None and usual.blocks:
            return _changed(usual, scale=scale)
        forms: Any = [*vars(layer).values()] if parallel else layer
        forms = self._usual_layer if layer is None else forms
        is_list = isinstance(forms, list | tuple) and all(
            isinstance(each, _Form | BlockSpec) for each in forms
        )
        if not is_list or sorted(map(_attends, forms)) != [False, True]:
            raise TypeError(
                "a layer is a list of an Attention and a FeedForward or Experts, in either order; "
                "or Parallel of the two."
            )
        if parallel and any(each.after for each in forms):
            raise ValueError("parallel blocks share one sum, so neither can have a norm `after`.")
        blocks = tuple(self._block(each, usual, number) for each in forms)
        return LayerSpec(blocks, parallel, scale or usual.scale)

    def _block(
        self, form: Attention | FeedForward | BlockSpec, layer: LayerSpec, number: int
    ) -> BlockSpec:
        """It amends that block of the `layer` which has the same job."""
        if isinstance(form, BlockSpec):
            return form
        usual = next((each for each in layer.blocks if _attends(each) == _attends(form)), None)
        chosen = form.windowed_layers if isinstance(form, Attention) else None
        key = id(form), id(usual), chosen is None or number in chosen
        if key not in self._blocks:
            if isinstance(form, Attention):
                block = self._attention(form, usual, key[-1])
            else:
                block = self._feed_forward(form, usual)
            before, after = self.norm("before", form.before), self.norm("after", form.after)
            self._blocks[key] = replace(block, before=before, after=after)
        return self._blocks[key]

    def _attention(self, form: Attention, usual: BlockSpec | None, windowed: bool) -> BlockSpec:
        usual = usual or self._plain_attention()
        if not isinstance(usual, GroupedAttention):
            if form != Attention(before=form.before, after=form.after):
                raise ValueError("latent attention takes only `before` and `after`.")
            return usual
        if form.kv_heads is not None and usual.heads % _count(
            "kv_heads", form.kv_heads, usual.heads
        ):
            raise ValueError(f"`kv_heads` divides the {usual.heads} heads; not {form.kv_heads}.")
        if form.head_dim is not None and _count("head_dim", form.head_dim, MOST_HEAD_DIM) % 2:
            raise ValueError("`head_dim` is even, since rotary embedding turns pairs.")
        norms = tuple(self.norm("head_norms", each) for each in form.head_norms or ())
        if len(norms) not in (0, 2, 3) or not all(norms):
            raise ValueError("`head_norms` are those of the query, the key and perhaps the value.")
        rope = _checked("`rope`", form.rope, Rope) or usual.rope
        return _changed(
            usual,
            **_joined(query=form.query, key=form.key, value=form.value),
            **_linears(output=form.output),
            kv_heads=form.kv_heads,
            head_dim=form.head_dim,
            head_norms=norms or None,
            rope=replace(rope, interleaved=rope.interleaved or bool(form.interleaved)),
            scale=_number("scale", form.scale) or (form.head_dim and form.head_dim**-0.5),
            scores=self.function("scores", form.scores),
            sinks=_checked("`sinks`", form.sinks, str),
            window=self._window(form, windowed),
        )

    def _plain_attention(self) -> GroupedAttention:
        config, head_dim = self._config, self._config.head_dim()
        query, key, value, output = (Linear(f"{LAYER}.self_attn.{n}_proj") for n in "qkvo")
        return GroupedAttention(
            heads=config.heads,
            kv_heads=config.kv_heads(),
            head_dim=head_dim,
            rope=config.rope(),
            scale=head_dim**-0.5,
            query=query,
            key=key,
            value=value,
            output=output,
        )

    def _window(self, form: Attention, applies: bool) -> int | None:
        if form.window is None:
            if form.windowed_layers is not None:
                raise ValueError("`windowed_layers` needs a `window`.")
            return None
        if not set(form.windowed_layers or ()) <= set(range(len(self._base.layers))):
            raise ValueError(f"`windowed_layers` are from 0 to {len(self._base.layers) - 1}.")
        # A window that covers the longest context hides nothing.
        hides = applies and _count("window", form.window, 2**63) < self._base.max_context
        return form.window if hides else 0

    def _feed_forward(self, form: FeedForward, usual: BlockSpec | None) -> BlockSpec:
        activation = self.function("activation", form.activation)
        if isinstance(form, Experts):
            count = _count("count", form.count, MOST_EXPERTS)
            inner, module = _count("width", form.width, MOST_WIDTH), f"{LAYER}.mlp"
            linears = _joined(gate=form.gate, up=form.up) | _linears(down=form.down)
            expert = Mlp.named(inner, f"{module}.experts.{{expert}}", "expert ")
            return MixtureOfExperts(
                count=count,
                routing=Router(
                    _count("chosen", form.chosen, count), normalised=bool(form.normalised)
                ),
                router=_checked("`router`", form.router, Linear) or Linear(f"{module}.gate"),
                expert=_changed(expert, **linears, activation=activation),
            )
        if isinstance(usual, MixtureOfExperts) and form.width is None:
            if form.gate or form.up or form.down:
                raise ValueError("this model has experts, whose tensors only Experts can name.")
            shared = usual.shared and _changed(usual.shared, activation=activation)
            return replace(
                usual, expert=_changed(usual.expert, activation=activation), shared=shared
            )
        width = None if form.width is None else _count("width", form.width, MOST_WIDTH)
        mlp = usual if isinstance(usual, Mlp) else Mlp.named(width or self._config.ffn_width)
        mlp = _changed(mlp, **_linears(down=form.down), activation=activation, width=width)
        if form.gate or not form.up:
            return replace(mlp, **_joined(gate=form.gate, up=form.up))
        if not activation:
            raise ValueError("a FeedForward without a `gate` needs an `activation`.")
        return replace(mlp, gate=None, **_linears(up=form.up))


def _attends(block: object) -> bool:
    return bool(block.cache) if isinstance(block, BlockSpec) else isinstance(block, Attention)


def _changed(spec: T, **changes: Any) -> T:
    """Those that are None change nothing."""
    return replace(spec, **{k: v for k, v in changes.items() if v is not None})  # type: ignore[type-var]


def _linears(**linears: Linear | None) -> dict[str, Any]:
    return {key: _checked(f"`{key}`", each, Linear) for key, each in linears.items() if each}


def _joined(**linears: Linear | None) -> dict[str, Any]:
    """They become one matrix on a chip."""
    given = _linears(**linears)
    if len({key in given and (given[key].bias,) for key in linears}) > 1:
        raise ValueError(f"give {' and '.join(linears)} together, all with a bias or all without.")
    return given


def _checked(what: str, value: T, kind: type) -> T:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{what} is a {kind.__name__}, not {value!r}.")
    return value


def _number(what: str, value: object) -> float | None:
    if value is not None and not (isinstance(value, int | float) and 1e-9 <= value <= 1e9):
        raise ValueError(f"`{what}` is a number from 1e-09 to 1e+09, not {value!r}.")
    return value


def _count(what: str, value: object, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"`{what}` is a whole number from 1 to {most:,}, not {value!r}.")
    return value
