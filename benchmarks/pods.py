"""What actors cost and gain: a full rack, two cores, and a pod that is already up."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import maiaray
from benchmarks.commands import MODEL, PROMPT, run_command
from benchmarks.report import Figure
from maiaray.emulator.runtime.pod import Pod
from maiaray.emulator.trace.writer import TraceWriter


@contextmanager
def calls_of(owner: type, name: str) -> Iterator[list[tuple[float, float]]]:
    """When each call began and ended."""
    original, spans = getattr(owner, name), []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments)
        spans.append((start, time.perf_counter()))
        return result

    with patch.object(owner, name, timed):
        yield spans


def generate(**options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        maiaray.generate(MODEL, max_new_tokens=1, out=folder, **options)


def second_chunk_s(**options: Any) -> float:
    """The first chunk's launch also loads the weights."""
    with calls_of(Pod, "launch") as spans:
        generate(**options)
    return spans[1][1] - spans[1][0]


def speed_up(pod: maiaray.LivePod, **options: Any) -> float:
    options = {"chunk_tokens": 128, **options}
    return statistics.median(
        second_chunk_s(actors="none", **options) / second_chunk_s(pod=pod, **options)
        for _ in range(3)
    )


def measure() -> Iterator[Figure]:
    seconds, peak_bytes, result = run_command(
        "collective", "all-reduce", "--chips=48", "--size=1MiB", "--values", "--actors=per-chip"
    )
    note = f"{len(result['actors'])} actors, {seconds:.0f} s"
    yield Figure("A rack's all-reduce with values: memory", peak_bytes / 1e9, "GB", None, 8, note)

    with maiaray.pod(4) as pod:
        tokens = range(1000, 1256)
        apart = speed_up(pod, prompt_tokens=[tokens, tokens], replicas=2)
        yield Figure("Two actors against one process: two prefills", apart, "times", 1.5)
        together = speed_up(pod, prompt_tokens=tokens, tp=2)
        yield Figure("The same: one tensor-parallel prefill", together, "times", 1.5)

        generate(prompt=PROMPT, tp=4, pod=pod)
        with calls_of(TraceWriter, "write") as replies:
            start = time.perf_counter()
            generate(prompt=PROMPT, tp=4, pod=pod)
        yield Figure("A second generation: first reply", replies[0][0] - start, "s", at_most=2)

    maiaray.pod_up("benchmark")
    try:
        flags = ("--prompt", PROMPT, "--max-new-tokens=1", "--tp=4", "--pod=benchmark")
        first_s, second_s = (run_command("generate", MODEL, *flags)[0] for _ in range(2))
    finally:
        maiaray.pod_down("benchmark")
    note = f"the first took {first_s:.1f} s"
    yield Figure("The same as a whole command, to its end", second_s, "s", note=note)
