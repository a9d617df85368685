"""The matrices that a quantised checkpoint leaves in BF16."""

import fnmatch
import re
from dataclasses import replace

from maiaray.errors import InputError
from maiaray.models.decoder.weight_layout import stacks
from maiaray.models.parallel.layout import Layout
from maiaray.models.parallel.placement import ExpertPlacement
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation, kind_of


def with_exclusions(config: ModelSpec, origin: str) -> Quantisation:
    """The config's own formats. Raises InputError unless all that share a buffer share one."""
    own = config.quantisation
    if not own.skipped:
        return own
    skipped = re.compile("|".join(fnmatch.translate(f"*.{each}.*") for each in own.skipped))
    by_expert = any(re.search(r"experts\.\d", each) for each in own.skipped)
    names = [each.name for each in config.sources(None if by_expert else 1) if own.covers(each)]
    left_out = {name for name in names if skipped.match(f".{name}.")}
    excluded = {kind_of(name): name for name in reversed(names) if name in left_out}
    joined = _joined(config)
    for name in (each for each in names if each not in left_out):
        kind = kind_of(name)
        for other in sorted(excluded.keys() & next((g for g in joined if kind in g), {kind})):
            raise InputError(
                f"{origin}: the quantisation leaves out {excluded[other]} but not {name}, and such "
                "matrices share a format. Use the model's unquantised release, and --weights."
            )
    return replace(own, excluded=tuple(sorted(excluded)))


def _joined(config: ModelSpec) -> list[set[str]]:
    """The kinds that are one matrix on a chip."""
    placement = ExpertPlacement(config.experts.count if config.experts else 0, 1)
    whole = Shard(config, Layout(), Layout().place(0), config.quantisation, placement)
    return [{kind_of(p.source.name) for p in each.pieces(0)} for each in stacks(whole).values()]
