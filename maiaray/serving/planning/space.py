"""The deployments that a plan chooses among."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec

FORMATS: dict[str, dict[str, str]] = {
    "own": {},
    "bf16": {"weights": "bf16", "kv": "bf16"},
    "fp8": {"weights": "fp8", "activations": "mxfp8", "kv": "fp8"},
    **{
        name: dict.fromkeys(("weights", "activations", "kv"), name)
        for name in ("mxfp8", "mxfp6", "mxfp4")
    },
}

_USUAL_CHIPS, _WIDEST_TP = 8, 16


@dataclass(frozen=True)
class Candidate:
    formats: tuple[tuple[str, str], ...]
    pools: tuple[Layout, ...]
    """One, or one that prefills and one that decodes."""
    max_batch: int
    chunk_tokens: int

    @property
    def chips(self) -> int:
        return sum(each.chips for each in self.pools)

    def single(self, place: int) -> "Candidate":
        """With one replica of one of its pools."""
        return replace(self, pools=(replace(self.pools[place], replicas=1, first_chip=0),))

    def options(self) -> dict[str, int | str]:
        """Those of `serve` for its layout and formats."""
        keys = [
            {key: n for key in ("tp", "pp", "ep", "replicas") if (n := getattr(pool, key)) > 1}
            for pool in self.pools
        ]
        if len(keys) == 1:
            return {**keys[0], **dict(self.formats)}
        prefill, decode = (
            ",".join(f"{key}={n}" for key, n in (*own.items(), ("first-chip", pool.first_chip)))
            for own, pool in zip(keys, self.pools, strict=True)
        )
        return {"prefill": prefill, "decode": decode, **dict(self.formats)}

    def flags(self) -> list[str]:
        options = self.options() | {"max_batch": self.max_batch, "chunk_tokens": self.chunk_tokens}
        return [
            word
            for key, each in options.items()
            for word in (f"--{key.replace('_', '-')}", str(each))
        ]


def usual_layouts(config: ModelSpec, chips: int, fits: Callable[[Layout], bool]) -> list[Layout]:
    """Replicas of a power of two of chips: up to two trays, and the two smallest that fit."""
    found: list[list[Layout]] = []
    size = 1
    while size <= chips and (size <= _USUAL_CHIPS or len(found) < 2):
        tp = min(size, _WIDEST_TP)
        layouts = [Layout(tp=tp, pp=size // tp)]
        if config.experts:
            layouts = [Layout(ep=size), Layout(tp=min(size, _USUAL_CHIPS), ep=size)]
        if fitting := list(filter(fits, dict.fromkeys(layouts))):
            found.append(fitting)
        size *= 2
    return [each for own in found for each in own]


def candidates(
    layouts: Mapping[tuple[tuple[str, str], ...], Sequence[Layout]],
    chips: int,
    pools: Sequence[int],
    batches: Sequence[int],
    chunks: Sequence[int],
) -> Iterator[Candidate]:
    """`layouts` are by formats. Each candidate uses as many of the chips as it can."""
    for formats, own in layouts.items():
        for layout, batch, chunk in product(own if 1 in pools else (), batches, chunks):
            whole = replace(layout, replicas=chips // layout.chips, first_chip=0)
            yield Candidate(formats, (whole,), batch, chunk)
        for prefill, decode in product(own if 2 in pools else (), own):
            for split, batch in product(_splits(prefill, decode, chips), batches):
                # Short chunks are for the sake of decodes, and that pool has none.
                yield Candidate(formats, split, batch, max(chunks))


def _splits(prefill: Layout, decode: Layout, chips: int) -> Iterator[tuple[Layout, Layout]]:
    for senders in range(1, (chips - decode.chips) // prefill.chips + 1):
        receivers, spare = divmod(chips - senders * prefill.chips, decode.chips)
        if spare < prefill.chips:
            first = replace(prefill, replicas=senders)
            second = replace(decode, replicas=receivers)
            # The larger replicas come first, so that none lies across more trays than it must.
            firsts = (0, first.chips) if prefill.chips >= decode.chips else (second.chips, 0)
            yield replace(first, first_chip=firsts[0]), replace(second, first_chip=firsts[1])
