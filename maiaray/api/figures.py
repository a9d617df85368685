"""A result's numbers as people read them."""

import re
from collections.abc import Callable

from maiaray.systems.units import PS_PER_S, format_rate, format_time


def format_figure(name: str, value: float | None) -> str:
    """In the unit that its name ends in, or that of its group, as in `ttft_s.p90`."""
    if value is None:
        return "none"
    for word in re.split(r"[. ]", name):
        for suffix, show in _BY_SUFFIX.items():
            if word.endswith(suffix):
                return show(value)
    return _plain(value)


def decimal_bytes(size_bytes: float) -> str:
    """Never in GiB, so that sizes side by side add up."""
    return format_rate(size_bytes).removesuffix("/s")


def _plain(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


_BY_SUFFIX: dict[str, Callable[[float], str]] = {
    "bytes_per_s": format_rate,
    "flops_per_s": lambda value: f"{_plain(value / 1e12)} TFLOP/s",
    "_per_s": _plain,
    "_s": lambda value: format_time(round(value * PS_PER_S)),
    "_bytes": decimal_bytes,
    "_j": lambda value: f"{_plain(value)} J",
    "_w": lambda value: f"{_plain(value)} W",
}
