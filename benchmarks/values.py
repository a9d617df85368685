"""SmolLM2 with values: a decode step against transformers, and four actors against one process.

`python -m benchmarks.values CASE` measures one side, in a process of its own.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import maiaray
from benchmarks.commands import MODEL, PROMPT, timed_module
from benchmarks.pods import calls_of
from benchmarks.report import Figure, medians
from maiaray.emulator.runtime.pod import Pod
from maiaray.models.loading.source import fetch_model

TOKENS, PAIRS = 12, 5
RECORDED_TRANSFORMERS_S = 0.062
"""Of transformers 5.27, on another machine."""


def generation_s(**options: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return maiaray.generate(MODEL, PROMPT, max_new_tokens=TOKENS, out=folder, **options).wall_s


def our_step_s() -> float:
    """From the end of one launch to that of the next, so that the host's part counts."""
    with calls_of(Pod, "launch") as spans:
        generation_s(actors="none")
    return statistics.median(after[1] - before[1] for before, after in pairwise(spans))


def transformers_step_s() -> float:
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(
        PROMPT, return_tensors="pt"
    ).input_ids
    cache, ends = None, []
    with torch.inference_mode():
        for _ in range(TOKENS):
            step = model(tokens, cache=cache)
            tokens, cache = step.logits[:, -1:].argmax(-1), step.cache
            ends.append(time.perf_counter())
    return statistics.median(after - before for before, after in pairwise(ends))


def started_generation_s(**where: Any) -> float:
    """In processes that have loaded their libraries, but have yet to load the weights."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"chips": 4, "size": "1KiB", "dtype": "bf16", "values": True, "out": folder}
        maiaray.collective("all-reduce", **options, **where)
    return generation_s(tp=4, **where)


def on_actors_s() -> float:
    with maiaray.pod(4) as pod:
        return started_generation_s(pod=pod)


CASES = {
    "step": our_step_s,
    "transformers": transformers_step_s,
    "actors": on_actors_s,
    "in-process": lambda: started_generation_s(actors="none"),
}


def compared(what: str, cases: tuple[str, str], most: float, recorded_s: float = 0) -> Figure:
    pairs, peak_bytes = [], 0
    for _ in range(PAIRS):
        _, peak_bytes, ours = timed_module("benchmarks.values", cases[0])
        theirs_s = recorded_s or timed_module("benchmarks.values", cases[1])[2]["seconds"]
        pairs.append((ours["seconds"], theirs_s))
    ours_s, theirs_s, ratio = medians(pairs)
    sides = {"ours": f"{ours_s:.3g} s", "against": f"{theirs_s:.3g} s", "peak_bytes": peak_bytes}
    return Figure(what, ratio, "x", None, most, "theirs as recorded" * bool(recorded_s), **sides)


def measure() -> Iterator[Figure]:
    fetch_model(MODEL, progress=sys.stderr.isatty())
    recorded_s = 0 if find_spec("torch") and find_spec("transformers") else RECORDED_TRANSFORMERS_S
    what = "Time of a SmolLM2 step with values / transformers"
    yield compared(what, ("step", "transformers"), 2, recorded_s)
    what = "Time of the README's generation, 4 actors / in-process"
    yield compared(what, ("actors", "in-process"), 1.5)


if __name__ == "__main__":
    print(json.dumps({"seconds": CASES[sys.argv[1]]()}))
