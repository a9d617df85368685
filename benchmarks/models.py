"""Large models as a user estimates them, and how near their kernels come to the chips' limits."""

from collections.abc import Iterator

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure
from maiaray.models.loading.source import fetch_model, load_config

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def measure() -> Iterator[Figure]:
    for name, layout, most_s in (
        ("Llama 3.1 405B", ("llama-3.1-405b", "--tp", "16"), 10),
        ("DeepSeek-V3", ("deepseek-v3", "--ep", "48", "--batch", "48"), 30),
    ):
        seconds, peak_bytes, result = run_command("estimate", *layout)
        what, note = (
            f"{name} decode on {result['chips']} chips",
            f"{result['instructions']:,} instructions",
        )
        yield Figure(f"{what}: time", seconds, "s", at_most=most_s, note=note)
        yield Figure(f"{what}: memory", peak_bytes / 1e9, "GB", at_most=2)

    fetch_model(GRANITE, progress=False)
    prompt = ",".join(map(str, range(1000, 1731)))
    seconds, peak_bytes, _ = run_command(
        "generate",
        GRANITE,
        "--prompt-tokens",
        prompt,
        "--force-tokens",
        "1," * 12,
        "--max-new-tokens",
        "12",
        "--ep",
        "4",
    )
    yield Figure("Granite with values, 731 + 12 tokens: time", seconds, "s", at_most=180)
    yield Figure("Granite with values, 731 + 12 tokens: memory", peak_bytes / 1e9, "GB", at_most=10)

    system, config = maiaray.load_system(), load_config("llama-3.1-70b")
    *_, step = run_command("estimate", "llama-3.1-70b", "--tp", "4", "--batch", "32")
    embedding = config.vocabulary * config.width
    needed_bytes = step["weight_bytes"] - 2 * embedding + step["kv_bytes"]
    sustained = 4 * system.hbm.bandwidth_bytes_per_s * system.hbm.efficiency_ppm / 1e6
    share = 100 * needed_bytes / step["time_s"] / sustained
    yield Figure("Llama 3.1 70B, 32 decodes: of sustained HBM", share, "%", 70, 100)
    seconds, _, step = run_command(
        "estimate", "llama-3.1-70b", "--tp", "4", "--phase", "prefill", "--context", "8192"
    )
    flops = (
        2 * 8192 * (step["parameters"] - 2 * embedding + len(config.layers) * config.width * 8192)
    )
    share = 100 * flops / step["time_s"] / (4 * maiaray.system().peak_flops_per_s["bf16"])
    yield Figure(
        "Llama 3.1 70B, prefill of 8,192: of peak", share, "%", 60, 100, f"{seconds:.0f} s"
    )
