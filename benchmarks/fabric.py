"""The default all-reduce on whole pods."""

from collections.abc import Iterator

from benchmarks.commands import run_command
from benchmarks.report import Figure, medians

PAIRS = 3


def measure() -> Iterator[Figure]:
    for system, chips, most_s, most_gb in (("maia200", 6144, 120, 4), ("maia300", 12288, 22, 3)):
        flags = ("--size=64MiB", f"--chips={chips}", f"--system={system}")
        seconds, peak_bytes, result = run_command("collective", "all-reduce", *flags)
        what = f"All-reduce on {chips:,} chips"
        note = f"{result['algorithm']}, {result['instructions']:,} instructions"
        yield Figure(f"{what}: time", seconds, "s", at_most=most_s, note=note)
        yield Figure(f"{what}: memory", peak_bytes / 1e9, "GB", at_most=most_gb)
    command = ("collective", "all-reduce", "--size=64MiB", "--chips=6144", "--no-fast-forward")
    one, two, ratio = medians(
        (run_command(*command, "--actors=none")[0], run_command(*command, "--actors=2")[0])
        for _ in range(PAIRS)
    )
    what = "All-reduce on 6,144 chips: speed-up on two actors"
    yield Figure(what, ratio, "x", at_least=1.5, ours=f"{two:.1f} s", against=f"{one:.1f} s")
