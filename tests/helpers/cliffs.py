"""A seeded search for cliffs: steps with more tokens, context or batch that are over 3% quicker.

`python -m tests.helpers.cliffs FIRST END` tries those seeds, and prints the worst of each.
"""

import random
import sys
from functools import partial
from itertools import accumulate

from maiaray.api.setup.model import ModelSetup
from maiaray.inputs.json_fields import Fields
from maiaray.models.families.presets import PRESETS
from maiaray.models.loading.config import config_from
from maiaray.models.stage.step import Cut
from maiaray.runner.cut_trials import CutTrials, running_alone
from maiaray.runner.expert_routing import choose_routing, count_choices
from maiaray.runner.model_runner import ModelRunner
from maiaray.runner.static_batch import EvenStep

MOST_GAIN = 1.03
NARROW = {"weights": "fp8", "activations": "mxfp8", "kv": "fp8"}
DENSE = ("smollm2-135m", "llama-3.2-1b", "llama-3.1-8b", "qwen2.5-7b", "qwen3-32b", "llama-3.1-70b")
SPARSE = ("granite-3.1-1b-a400m", "qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3")
LAYOUTS = ({}, {}, {"tp": 2}, {"tp": 4}, {"tp": 4}, {"tp": 8}, {"pp": 2}, {"cp": 2})


def draw(seed):
    """A model, its options, and ever larger steps: around a round number, and a few beyond."""
    rng = random.Random(seed)
    preset = rng.choice(DENSE + DENSE + SPARSE)
    options = rng.choice(LAYOUTS + ({"ep": 4},) * 4 * (preset in SPARSE)) | rng.choice(({}, NARROW))
    options |= {"system": rng.choice(("maia200", "maia200", "maia300"))}
    axis = rng.choice(("tokens", "tokens", "context", "batch"))
    middle = rng.choice((2, 3, 4, 5)) << rng.randint(
        *{"tokens": (4, 10), "context": (7, 12)}.get(axis, (0, 6))
    )
    sizes = sorted(
        {
            middle - 1,
            middle,
            middle + 1,
            *(middle + 1 + rng.randrange(middle // 2) for _ in range(3)),
        }
    )
    sizes = [each // 8 + 1 for each in sizes] if preset == "deepseek-v3" and middle > 999 else sizes
    batch, context = rng.choice((1, 3, 16, 48)), rng.choice((200, 1000, 6000))
    steps = {
        "tokens": [("prefill", 1, each) for each in sizes],
        "context": [("decode", batch, each) for each in sizes],
        "batch": [("decode", each, context) for each in sizes],
    }
    return preset, options, steps[axis]


def time_s(preset, options, phase, batch, context):
    """From two depths, since each further layer takes the same."""
    values, pp, times = PRESETS[preset].values, options.get("pp", 1), []
    values = (
        values | {"max_position_embeddings": 1 << 17} if "rope_scaling" not in values else values
    )
    period = 2 if preset.startswith("gpt-oss") else 1
    values = values | {"first_k_dense_replace": 0} if preset == "deepseek-v3" else values
    setup = ModelSetup(options | {"overrides": ["hbm.capacity=4TB"]})
    whole = setup.job(config_from(Fields(values, preset)))
    step = EvenStep(phase, context).of(whole, batch)
    plan = ModelRunner(whole, choose_cut=CutTrials(whole)).plan(step).batch.step
    cut = plan.turns, plan.lanes
    for layers in (period * pp, 2 * period * pp):
        job = setup.job(config_from(Fields(values | {"num_hidden_layers": layers}, preset)))
        experts = job.config.experts
        count = experts and partial(
            count_choices, experts, routing=choose_routing("uniform", experts, 0)
        )
        with running_alone(ModelRunner(job, count, lambda *_: Cut(*cut))) as runner:
            times.append(runner.execute(EvenStep(phase, context).of(job, batch)).time_ps / 1e12)
    return times[0] + (times[1] - times[0]) * (values["num_hidden_layers"] / period / pp - 1)


def worst_gain(seed):
    """How many times as quick as a smaller step a larger one is at most, and a description."""
    preset, options, steps = draw(seed)
    times = [time_s(preset, options, *each) for each in steps]
    gain = max(before / own for before, own in zip(accumulate(times, max), times, strict=True))
    listed = ", ".join(f"{b}x{n}: {1e3 * t:.3f}" for (_, b, n), t in zip(steps, times, strict=True))
    return gain, f"{preset} {options} {steps[0][0]} ms {listed}"


if __name__ == "__main__":
    gains = []
    for seed in range(*map(int, sys.argv[1:])):
        gain, text = worst_gain(seed)
        gains.append(gain)
        print(f"seed {seed}: {gain:.3f}{' CLIFF' * (gain > MOST_GAIN)} {text}", flush=True)
    print(f"{sum(each > MOST_GAIN for each in gains)} cliffs; the worst gain is {max(gains):.3f}")
    sys.exit(max(gains) > MOST_GAIN)
