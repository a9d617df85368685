"""The shipped algorithms. Each module has a function for each collective that it serves.

Its `estimate_s` is a rough time, or infinite where it would refuse. One that never beats the others
has none, and so `auto` does not consider it.
"""

from importlib import import_module

_NAMES = (
    *("direct", "ring", "multi-ring", "halving-doubling", "hierarchical"),
    *("stepped-rings", "staged-rings"),
)
ALGORITHMS = {name: import_module(f"{__name__}.{name.replace('-', '_')}") for name in _NAMES}
