"""The formats of a model's weights, activations and KV cache, from its config or from flags."""

from dataclasses import dataclass, replace

from maiaray.errors import InputError
from maiaray.models.jsonfile import Fields
from maiaray.numerics.formats import Format, bf16, fp8, mxfp4, mxfp6, mxfp8

_FORMATS = {"bf16": bf16, "fp8": fp8, "mxfp8": mxfp8, "mxfp6": mxfp6, "mxfp4": mxfp4}
_BLOCK_FP8, _USUAL_BLOCK = "fp8-block", (128, 128)
_MOST_BLOCK = 1 << 12
_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers")
_KEYS = {
    "fp8": {"fmt", "activation_scheme", "weight_block_size"},
    "mxfp4": set(),
}


@dataclass(frozen=True)
class Narrowing:
    """Embeddings, the output head, routers, norms and biases are never narrowed."""

    weights: Format = bf16
    block: tuple[int, int] | None = None
    """The outputs by inputs that share a scale in FP8. By default a whole tensor does."""
    experts_only: bool = False
    activations: Format = bf16
    """As the tensor unit reads them for a narrow matrix."""
    kv: Format = bf16
    skipped: tuple[str, ...] = ()
    """Modules that the config leaves out."""

    def chosen(self, weights: str | None, activations: str | None, kv: str | None) -> "Narrowing":
        """With these flags. Naming the config's own format changes nothing."""
        chosen = self
        if weights is not None:
            blocked = str(weights).lower() == _BLOCK_FP8
            dtype = fp8 if blocked else _named("--weights", weights, [*_FORMATS, _BLOCK_FP8])
            if dtype is not self.weights or (blocked and not self.block):
                chosen = Narrowing(dtype, _USUAL_BLOCK if blocked else None)
        if activations is not None:
            names = [name for name in _FORMATS if name != "fp8"]
            chosen = replace(chosen, activations=_named("--activations", activations, names))
            if chosen.weights is bf16 and chosen.activations is not bf16:
                raise InputError("Narrow --activations gain nothing without narrow --weights.")
        return chosen if kv is None else replace(chosen, kv=_named("--kv", kv, list(_FORMATS)))

    def names(self) -> dict[str, str]:
        """By flag, as it would be given."""
        spelt = {dtype: name for name, dtype in _FORMATS.items()}
        weights = _BLOCK_FP8 if self.block else spelt[self.weights]
        return {"weights": weights, "activations": spelt[self.activations], "kv": spelt[self.kv]}


def read_narrowing(fields: Fields) -> Narrowing:
    for key in ("quantization", "compression_config"):
        if fields.get(key):
            raise fields.unsupported(key, "Use the model's unquantised release, and --weights.")
    section = fields.section("quantization_config")
    if not section.values:
        return Narrowing()
    method = section.text("quant_method", "")
    if method not in _KEYS:
        raise fields.unsupported(
            "quantization_config", "Use an fp8, mxfp4 or unquantised release, and --weights."
        )
    for key in sorted(section.values.keys() - {"quant_method", *_SKIP_KEYS, *_KEYS[method]}):
        if section.get(key) and (key, section.get(key)) != ("scale_fmt", "float"):
            raise section.unsupported(key, "Use a release without it.")
    skipped = tuple(name for key in _SKIP_KEYS for name in section.texts(key))
    if method == "mxfp4":
        return Narrowing(mxfp4, experts_only=True, skipped=skipped)
    section.require("fmt", "e4m3")
    section.require("activation_scheme", "dynamic")
    block = section.numbers("weight_block_size", 1, _MOST_BLOCK)
    if len(block) not in (0, 2):
        raise section.invalid("weight_block_size", "two lengths")
    return Narrowing(fp8, (block[0], block[1]) if block else None, False, mxfp8, skipped=skipped)


def _named(flag: str, name: str, choices: list[str]) -> Format:
    if str(name).lower() not in choices:
        raise InputError(f"{flag} takes {', '.join(choices)}; not {name!r}.")
    return _FORMATS[name.lower()]
