"""Fast-forward against the same command without it. Times leave out Python's start."""

from collections.abc import Iterator

from benchmarks.commands import run_command
from benchmarks.report import Figure, medians

PAIRS = 3
CASES = {
    "A 70B prefill of 8,192": ("llama-3.1-70b --tp=4 --phase=prefill --context=8192", 20),
    "DeepSeek-V3's decode on 48 chips": ("deepseek-v3 --ep=48 --batch=48", 4),
}


def measure() -> Iterator[Figure]:
    for name, (flags, least) in CASES.items():
        pairs = [
            [
                run_command("estimate", *flags.split(), each)
                for each in ("--no-fast-forward", "--fast-forward")
            ]
            for _ in range(PAIRS)
        ]
        (*_, slow), (_, peak_bytes, quick) = pairs[0]
        if slow["digest"] != quick["digest"]:
            raise AssertionError(f"{name} differs with fast-forward")
        slow_s, quick_s, ratio = medians((a[2]["wall_s"], b[2]["wall_s"]) for a, b in pairs)
        sides = {"ours": f"{quick_s:.2f} s", "against": f"{slow_s:.1f} s", "peak_bytes": peak_bytes}
        note = f"{quick['executed_instructions']:,} of {quick['instructions']:,} executed"
        yield Figure(f"{name}: quicker by", ratio, "x", least, note=note, **sides)
