"""A result's numbers as people read them."""

import re
from collections.abc import Callable

from maiaray.systems.units import decimal_bytes, format_rate, format_seconds


def format_figure(name: str, value: float | None) -> str:
    """In the unit that its name ends in, or that of its group, as in `ttft_s.p90`."""
    if value is None:
        return "none"
    for word in re.split(r"[. ]", name):
        for suffix, show in _BY_SUFFIX.items():
            if word.endswith(suffix):
                return show(value)
    return _plain(value)


def _plain(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


_BY_SUFFIX: dict[str, Callable[[float], str]] = {
    "bytes_per_s": format_rate,
    "flops_per_s": lambda value: f"{_plain(value / 1e12)} TFLOP/s",
    "_per_s": _plain,
    "_s": format_seconds,
    "_bytes": decimal_bytes,
    "_j": lambda value: f"{_plain(value)} J",
    "_w": lambda value: f"{_plain(value)} W",
}
