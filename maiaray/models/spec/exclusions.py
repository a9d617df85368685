"""The matrices that a quantised checkpoint leaves in BF16."""

import fnmatch
import re
from dataclasses import replace

from maiaray.errors import InputError
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation, kind_of
from maiaray.models.spec.tensors import all_sources, expert_sources, layer_sources


def with_exclusions(config: ModelSpec, origin: str) -> Quantisation:
    """The config's own formats. Raises InputError unless all that share a buffer share one."""
    narrowing = config.narrowing
    if not narrowing.skipped:
        return narrowing
    skipped = re.compile("|".join(fnmatch.translate(f"*.{each}.*") for each in narrowing.skipped))
    by_expert = any(re.search(r"experts\.\d", each) for each in narrowing.skipped)
    names = [
        each.name
        for each in all_sources(config, experts=None if by_expert else 1)
        if each.is_narrowed(narrowing)
    ]
    left_out = {name for name in names if skipped.match(f".{name}.")}
    wide = {kind_of(name): name for name in reversed(names) if name in left_out}
    joined = _joined(config)
    for name in (each for each in names if each not in left_out):
        kind = kind_of(name)
        for other in sorted(wide.keys() & next((g for g in joined if kind in g), {kind})):
            raise InputError(
                f"{origin}: the quantisation leaves out {wide[other]} but not {name}, and such "
                "matrices share a format. Use the model's unquantised release, and --weights."
            )
    return replace(narrowing, wide=tuple(sorted(wide)))


def _joined(config: ModelSpec) -> list[set[str]]:
    """The kinds that read the same input, and so are one matrix on a chip."""
    query = "q down" if config.latent and config.latent.query_rank else "q"
    layers = {config.is_sparse(layer): layer for layer in range(config.layers)}
    groups = [layer_sources(config, layer) for layer in layers.values()]
    groups += [expert_sources(config, layers[True], 0)] if True in layers else []
    return [
        {kind_of(sources[key].name) for key in keys if key in sources}
        for sources in groups
        for keys in (("query", "key", "value", query, "kv down"), ("gate", "up"))
    ]
