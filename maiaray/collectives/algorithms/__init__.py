"""The shipped algorithms. Each module has a function for each collective that it serves.

Its `estimate_s` is a rough time, or infinite where it would refuse.
"""

from maiaray.collectives.algorithms import (
    direct,
    halving_doubling,
    hierarchical,
    multi_ring,
    ring,
    staged_rings,
    stepped_rings,
)

ALGORITHMS = {
    "direct": direct,
    "ring": ring,
    "multi-ring": multi_ring,
    "halving-doubling": halving_doubling,
    "hierarchical": hierarchical,
    "stepped-rings": stepped_rings,
    "staged-rings": staged_rings,
}
