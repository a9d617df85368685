"""Runs with and without fast-forward, which must not differ in anything.

`python -m tests.helpers.skipping FIRST END` tries those seeds and prints any difference.
"""

import json
import random
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pyarrow as pa

import maiaray
from maiaray.emulator.fast_forward import controller
from maiaray.emulator.runtime import partition
from tests.helpers.paths import FIXTURES
from tests.helpers.repeating_kernels import TRAPS, RepeatingKernel
from tests.helpers.run_results import read_json, read_table

EAGER = controller.Costs(stop=0, field=0, proof=0, share=1)
"""Looks at every turn, however little there is to gain."""

_MODELS = ("llama-tied", "qwen3", "mistral", "mixtral", "deepseek-lite", "gpt-oss")
_LAYOUTS = ({}, {}, {"tp": 2}, {"tp": 4}, {"pp": 2}, {"tp": 2, "pp": 2}, {"replicas": 2})
_CHIPS = ([0], [0], [0, 1], [0, 1], [0, 1, 2, 3], [1, 0, 2], [0, 4], [0, 1, 4, 5], [0, 96])
_UNMODELLED = ("wall_s", "run_dir", "actors", "sync_rounds", "executed_instructions")


def outcome(command, **options):
    """How many instructions were skipped, and all that was modelled."""
    with TemporaryDirectory() as out:
        try:
            result = command(out=out, **options)
        except maiaray.MaiarayError as error:
            return 0, {"error": str(error)}
        found = {n: each for n, each in result.to_json().items() if n not in _UNMODELLED}
        if any(each["kind"] != "deadlock" for each in found.get("findings", ())):
            # Where several chips would fail, any may be the first to be emulated that far.
            return 0, {"error": re.sub(r"chip \d+", "a chip", str(found["findings"]))}
        for path in Path(out).glob("*.arrow"):
            table = read_table(out, path.stem)
            plain = [c.cast(pa.string()) if pa.types.is_dictionary(c.type) else c for c in table]
            table = pa.table(plain, table.column_names)
            found[path.name] = table.sort_by([(name, "ascending") for name in table.column_names])
        return result.instructions - result.executed_instructions, found


def skipped(command, costs=EAGER, **options):
    """The count of instructions. Fails if anything differs from a run that skips none."""
    with patch.object(controller, "COSTS", costs):
        count, quick = outcome(command, **options)
    none, slow = outcome(command, fast_forward=False)
    assert none == 0
    assert [name for name in quick | slow if quick.get(name) != slow.get(name)] == []
    return count


def timed(kernel, **options):
    return partial(maiaray.run, kernel, values=False, checks=False, detail="ops", **options)


def draw(seed, folder):
    """Its kind, and the command."""
    rng = random.Random(seed)
    system, chips = rng.choice(("maia200", "maia200", "maia300")), rng.choice(_CHIPS)
    overrides = ["chip.clusters=4" if system == "maia300" else f"chip.clusters={rng.randint(1, 2)}"]
    overrides += [f"chip.tiles_per_cluster={rng.randint(1, 2)}"]
    overrides += [f"control.queue_depth={rng.choice((4, 8, 32))}"]
    overrides += ["fabric.train_packets=1"] * (rng.random() < 0.1)
    start, chip = rng.randint(12, 120), rng.choice(chips) if seed % 10 > 1 else 0
    faults = rng.choice(
        (
            *[()] * 6,
            f"slow-chip={chip}:0.37",
            f"slow-chip={chip}:0.5@{start}us",
            f"slow-chip={chip}:0.8@{start}us..{start + rng.randint(1, 50)}us",
        )
    )
    shared = {"system": system, "overrides": overrides, "faults": faults}
    if seed % 10 == 0:
        return "model", partial(maiaray.estimate, *_model(rng, folder), **_step(rng), **shared)
    if seed % 10 == 1:
        name = rng.choice(("all-reduce", "all-gather", "reduce-scatter"))
        count = rng.choice((4, 8, 12, 16, 24, 32, 36))
        overrides += ["rack.trays=1"] * (system == "maia200" and rng.random() < 0.7)
        size = count * rng.choice((64, 4096, 1 << 20, 1 << 23)) + rng.choice((0, 0, 0, 6))
        algorithm = rng.choice(("ring", "ring", "ring", "auto"))
        own = {"size": size, "chips": count, "algorithm": algorithm}
        return "collective", partial(maiaray.collective, name, **own, **shared)
    trap = rng.choice((None, None, *TRAPS))
    kernel = RepeatingKernel(rng, maiaray.load_system(system, overrides), chips, trap).kernel
    return "fault" if "@" in faults else trap or "regular", timed(kernel, faults=faults)


def _model(rng, folder):
    config = read_json(FIXTURES / rng.choice(_MODELS) / "config.json")
    config["num_hidden_layers"] = layers = rng.randint(8, 40)
    if kinds := config.get("layer_types"):
        config["layer_types"] = (kinds * layers)[:layers]
    path = Path(folder, "config.json")
    path.write_text(json.dumps(config))
    return [path]


def _step(rng):
    sizes = {"batch": rng.choice((1, 3, 8)), "context": rng.choice((1, 17, 40))}
    lanes = {"micro_batches": rng.choice((None, None, 2, 4))}
    return {"phase": rng.choice(("decode", "prefill")), **sizes, **lanes, **rng.choice(_LAYOUTS)}


def walk(seeds):
    """For each kind of case: how many there were, and how many of them skipped."""
    cases, skipping = Counter(), Counter()
    for seed in seeds:
        with TemporaryDirectory() as folder:
            kind, command = draw(seed, folder)
            try:
                # As in a large pod, or not.
                with (
                    patch.object(partition, "LEAST_CHIPS_TO_DEFER", 16 * (seed % 3)),
                    patch.object(controller, "_MOST_COPIED_BYTES", 1 << (26 if seed % 13 else 0)),
                ):
                    count = skipped(command, EAGER if seed % 7 else controller.COSTS)
            except Exception as error:
                error.add_note(f"seed {seed}, {kind}")
                raise
        cases[kind] += 1
        skipping[kind] += count > 0
    return cases, skipping


if __name__ == "__main__":
    for counts in walk(range(*map(int, sys.argv[1:]))):
        print(dict(counts))
