"""`python -m benchmarks [NAME...]` prints one table, and fails if a target is missed."""

import sys
from importlib import import_module

NAMES = (
    "instructions",
    "rounds",
    "commands",
    "models",
    "checks",
    "fabric",
    "pods",
    "replays",
    "scaling",
    "serving",
    "traces",
    "fidelity",
    "pytorch",
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"Unknown benchmark {unknown.pop()!r}. There are: {', '.join(NAMES)}.")
missed = False
for name in chosen:
    for figure in import_module(f"benchmarks.{name}").measure():
        print(figure, flush=True)
        missed |= not figure.holds
sys.exit(missed)
