"""How a user's family puts the shared blocks together. docs/guides/extending.md is the manual."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from maiaray.kernels.routing import Router
from maiaray.models.families.shipped import FAMILIES, MOST_EXPERTS, MOST_WIDTH, NUMBERED
from maiaray.models.families.user import Config, Model, OwnFunction
from maiaray.models.loading.config import read_like
from maiaray.models.spec import model as described
from maiaray.models.spec.layer import Branch, Function, Linear, Norm
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.norms import RootMeanSquare
from maiaray.models.spec.tensors import count_parameters

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _Block:
    """Whatever is None, but for the two norms, is as in the family that the model is like."""

    before: Norm | None
    after: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(_Block):
    query: Linear | None = None
    key: Linear | None = None
    value: Linear | None = None
    output: Linear | None = None
    head_norms: tuple[Norm, Norm] | None = None
    scale: float | None = None
    scores: Function | None = None
    interleaved: bool = False
    window: int | None = None
    windowed_layers: Collection[int] | None = None


@dataclass(frozen=True, kw_only=True)
class FeedForward(_Block):
    """With an `up` and no `gate`, it is not gated."""

    gate: Linear | None = None
    up: Linear | None = None
    down: Linear | None = None
    activation: Function | None = None


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    count: int
    chosen: int
    width: int
    router: Linear | None = None
    normalised: bool = True


@dataclass(frozen=True)
class Parallel:
    attention: Attention
    feed_forward: FeedForward


def decoder(
    config: Config,
    layer: Sequence[Attention | FeedForward] | Parallel | None = None,
    *,
    like: str | None = None,
    embedding: Linear | None = None,
    positions: Linear | None = None,
    final_norm: Norm | None = None,
    output_head: Linear | None = None,
    embedding_gain: float | None = None,
    residual_gain: float | None = None,
    logits: Function | None = None,
) -> Model:
    """The plain decoder of `config`'s sizes, or the shipped family `like`, with these changes."""
    _checked("decoder's first argument", config, Config)
    if like is not None and like not in FAMILIES:
        raise ValueError(f"`like` is one of {', '.join(FAMILIES)}; not {like!r}.")
    draft = _Draft(config, read_like(config._fields, like))
    if layer is not None:
        draft.arrange(layer)
    draft.name({"embedding": embedding, "positions": positions, "output head": output_head})
    if any(each and (each.bias or each.transposed) for each in (embedding, positions)):
        raise ValueError("`embedding` and `positions` are tables, without bias or transposing.")
    draft.change(
        final_norm=draft.norm("final_norm", final_norm),
        positions=positions and draft.model.max_context,
        embedding_gain=_number("embedding_gain", embedding_gain),
        residual_gain=_number("residual_gain", residual_gain),
        logits=draft.function("logits", logits),
    )
    # Goes through every tensor, and so refuses a split that does not add up.
    count_parameters(draft.model)
    return Model(draft.model, tuple(draft.functions))


class _Draft:
    def __init__(self, config: Config, model: ModelSpec) -> None:
        self._reading, self.model = config._reading, model
        self.functions: list[Function] = []

    def change(self, **changes: Any) -> None:
        self.model = replace(self.model, **{k: v for k, v in changes.items() if v is not None})

    def name(self, linears: dict[str, Linear | None], joined: Sequence[str] = ()) -> None:
        """The `joined` ones become one matrix on a chip."""
        given = {k: _checked(f"`{k}`", each, Linear) for k, each in linears.items() if each}
        if len({key in given and (given[key].bias,) for key in joined}) > 1:
            raise ValueError(
                f"give {' and '.join(joined)} together, all with a bias or all without."
            )
        self.change(names=(*self.model.names, *given.items()))

    def function(self, what: str, function: Function | None) -> Function | None:
        # The shipped norm stays recognisable, since a user's kernel may replace it.
        if function is None or isinstance(function, RootMeanSquare):
            return function
        if not callable(function):
            raise TypeError(f"`{what}` is a function, not {function!r}.")
        if function not in self.functions:
            self.functions.append(function)
        return OwnFunction(self._reading, self.functions.index(function))

    def norm(self, what: str, norm: Norm | None) -> Norm | None:
        function = norm and self.function(what, _checked(f"`{what}`", norm, Norm).function)
        return Norm(function, *norm.tensors) if norm and function else None

    def arrange(self, layer: object) -> None:
        together = isinstance(layer, Parallel)
        blocks = list(vars(layer).values()) if together else layer
        kinds = [
            [isinstance(each, kind) for each in blocks] if isinstance(blocks, list | tuple) else []
            for kind in (Attention, FeedForward)
        ]
        if sorted(kinds) != [[False, True], [True, False]]:
            raise TypeError(
                "a layer is a list of an Attention and a FeedForward or Experts, in either order; "
                "or Parallel of the two."
            )
        assert isinstance(blocks, list | tuple)
        if together and any(each.after for each in blocks):
            raise ValueError("parallel blocks share one sum, so neither can have a norm `after`.")
        branches = tuple(map(self._branch, blocks))
        self.change(layer=(branches,) if together else tuple((each,) for each in branches))

    def _branch(self, block: Attention | FeedForward) -> Branch:
        norms = self.norm("before", block.before), self.norm("after", block.after)
        if isinstance(block, Attention):
            self._attention(block)
            return Branch("attention", *norms)
        self._feed_forward(block)
        return Branch("feed-forward", *norms)

    def _attention(self, block: Attention) -> None:
        model = self.model
        if model.latent and block != Attention(before=block.before, after=block.after):
            raise ValueError("latent attention takes only `before` and `after`.")
        linears = {name: getattr(block, name) for name in ("query", "key", "value", "output")}
        self.name(linears, ("query", "key", "value"))
        if block.head_norms is not None:
            query, key = (self.norm("head_norms", each) for each in block.head_norms)
            self.change(head_norms=(query, key))
        self.change(
            score_scale=_number("scale", block.scale),
            scores=self.function("scores", block.scores),
            rope=replace(model.rope, interleaved=True) if block.interleaved else None,
        )
        if block.window is None:
            if block.windowed_layers is not None:
                raise ValueError("`windowed_layers` needs a `window`.")
            return
        every, chosen = frozenset(range(model.layers)), block.windowed_layers
        layers = every if chosen is None else frozenset(chosen)
        if not layers <= every:
            raise ValueError(f"`windowed_layers` are from 0 to {model.layers - 1}.")
        hides = bool(layers) and _count("window", block.window, 2**63) < model.max_context
        self.change(window=block.window * hides, windowed=layers if hides else frozenset())

    def _feed_forward(self, block: FeedForward) -> None:
        linears = {name: getattr(block, name) for name in ("gate", "up", "down")}
        self.change(activation=self.function("activation", block.activation))
        if isinstance(block, Experts):
            count = _count("count", block.count, MOST_EXPERTS)
            router = Router(
                _count("chosen", block.chosen, count), normalised=bool(block.normalised)
            )
            width, layers = _count("width", block.width, MOST_WIDTH), range(self.model.layers)
            self.change(
                experts=described.Experts(count, width, router, frozenset(layers), NUMBERED)
            )
            linears = {f"expert {name}": each for name, each in linears.items()}
            self.name(linears | {"router": block.router}, ("expert gate", "expert up"))
        elif self.model.experts and any(linears.values()):
            raise ValueError("this model has experts, whose tensors only Experts can name.")
        else:
            gated = bool(block.gate or not block.up)
            if not (gated or block.activation):
                raise ValueError("a FeedForward without a `gate` needs an `activation`.")
            self.name(linears, ("gate", "up") * gated)
            self.change(gated=gated)


def _checked(what: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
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
