"""Which linear layers are split over the chips, and how."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Literal, get_args

from maiaray.errors import InputError

Style = Literal["colwise", "colwise_gather_output", "rowwise"]

_STYLES: tuple[Style, ...] = get_args(Style)


def styles_for(plan: Mapping[str, object], layers: Iterable[str]) -> dict[str, Style]:
    """By the name of each linear layer that the plan covers. `*` stays within a dotted part."""
    styles: dict[str, Style] = {}
    layers = list(dict.fromkeys(layers))
    for pattern, given in plan.items():
        style, wanted = _style(pattern, given), str(pattern).split(".")
        matches = [
            name
            for name in layers
            if len(parts := name.split(".")) == len(wanted) and all(map(fnmatchcase, parts, wanted))
        ]
        if not matches:
            some = f" They have names such as {layers[0]!r}." if layers else ""
            raise InputError(f"The plan's {pattern!r} matches no linear layer that runs.{some}")
        for name in matches:
            if styles.setdefault(name, style) != style:
                raise InputError(f"The plan makes {name} both {styles[name]} and {style}.")
    return styles


def _style(pattern: str, given: object) -> Style:
    # By name, since importing PyTorch's classes takes seconds and not every build has them.
    kinds = [each.__name__ for each in type(given).__mro__]
    replicates = any(each.is_replicate() for each in getattr(given, "output_layouts", ()))
    if "ColwiseParallel" in kinds:
        return "colwise_gather_output" if replicates else "colwise"
    if "RowwiseParallel" in kinds and replicates:
        return "rowwise"
    for style in _STYLES:
        if given == style:
            return style
    raise InputError(
        f"The plan gives {pattern!r} the style {given!r}. There are {', '.join(_STYLES)}, "
        "ColwiseParallel(), and RowwiseParallel() with its output replicated."
    )
