"""The usual norms."""

from dataclasses import dataclass

from maiaray.kernels.pointwise import rms_normed
from maiaray.lang import Value
from maiaray.models.spec.layer import Branch, Layer, Norm


@dataclass(frozen=True)
class RootMeanSquare:
    epsilon: float

    def __call__(self, values: Value, gain: Value) -> Value:
        return rms_normed(values, gain, self.epsilon)


@dataclass(frozen=True)
class Centred:
    epsilon: float

    def __call__(self, values: Value, gain: Value, bias: Value | None = None) -> Value:
        normed = rms_normed(values - values.mean(), gain, self.epsilon)
        return normed if bias is None else normed + bias


def rms_norm(name: str, epsilon: float) -> Norm:
    """With the gain `name.weight`."""
    return Norm(RootMeanSquare(float(epsilon)), f"{name}.weight")


def layer_norm(name: str, epsilon: float, *, bias: bool = True) -> Norm:
    """With the gain `name.weight`, and `name.bias`."""
    return Norm(Centred(float(epsilon)), f"{name}.weight", *[f"{name}.bias"] * bool(bias))


def usual_layer(epsilon: float) -> Layer:
    first, second = (
        rms_norm(f"model.layers.{{layer}}.{name}_layernorm", epsilon)
        for name in ("input", "post_attention")
    )
    return (Branch("attention", first),), (Branch("feed-forward", second),)


def usual_head_norms(epsilon: float) -> tuple[Norm, ...]:
    return tuple(rms_norm(f"model.layers.{{layer}}.self_attn.{n}_norm", epsilon) for n in "qk")
