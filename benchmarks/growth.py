"""Ten times the chips, tokens, context, message size or requests.

The work is then ten times as much, or more if the instructions are. Times leave out Python's start.
"""

import tempfile
from collections.abc import Iterator

from benchmarks.commands import run_command
from benchmarks.report import Figure, medians

PAIRS = 5
REQUESTS = "serve llama-3.1-8b --rate=20 --input-tokens=100:900 --output-tokens=50:350 --count"
COMMANDS = {
    "chips": ("collective all-reduce --size=64MiB --chips", 96),
    "tokens": ("estimate llama-3.1-8b --phase=prefill --context", 1600),
    "context": ("estimate llama-3.1-8b --batch=8 --context", 13_000),
    "message size": ("traffic flow --chips=49 --set=fabric.train_packets=1 --size", 10**9),
    "requests": (REQUESTS, 10_000),
}


def measure() -> Iterator[Figure]:
    for name, (text, amount) in COMMANDS.items():
        with tempfile.TemporaryDirectory() as cache:
            *command, flag = text.split()
            if name == "requests":
                command += ["--cache", cache]
                run_command(*command, flag, str(10 * amount))
            pairs = [
                [run_command(*command, flag, str(n)) for n in (10 * amount, amount)]
                for _ in range(PAIRS)
            ]
        (_, large_bytes, large), (_, small_bytes, small) = pairs[0]
        work = max(10, large.get("instructions", 1) / small.get("instructions", 1))
        large_s, small_s, growth = medians((a[2]["wall_s"], b[2]["wall_s"]) for a, b in pairs)
        times = {"ours": f"{large_s:.1f} s", "against": f"{small_s:.1f} s"}
        yield Figure(f"Ten times the {name}: time", growth, "x", at_most=work, **times)
        sizes = {"ours": f"{large_bytes / 1e9:.2f} GB", "against": f"{small_bytes / 1e9:.2f} GB"}
        growth = large_bytes / small_bytes
        yield Figure(f"Ten times the {name}: memory", growth, "x", at_most=work, **sizes)
