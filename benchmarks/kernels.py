"""How near long contexts and wide experts come to the chips' limits, in modelled time."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure
from maiaray.models.families.presets import PRESETS

NARROW = "--weights fp8 --activations mxfp8 --kv fp8"


def estimate(flags: str) -> dict[str, Any]:
    return run_command("estimate", *flags.split())[-1]


def attention_s(flags: str) -> float:
    return estimate(flags)["time_by_operation_s"]["attention"]


def changed(folder: str, preset: str, **changes: int) -> Path:
    path = Path(folder, f"{preset}.json")
    path.write_text(json.dumps(PRESETS[preset].values | changes))
    return path


def measure() -> Iterator[Figure]:
    prefill, flops = "llama-3.1-8b --phase prefill --context", 32 * 4096 * 2 * 32768**2
    rate = flops / attention_s(f"{prefill} 32768 {NARROW}")
    yield Figure("Causal FP8 attention, 8B, 32,768 tokens", rate / 1e15, "PFLOP/s", 1.4)
    rate, peak = flops / attention_s(f"{prefill} 32768"), maiaray.system().peak_flops_per_s["bf16"]
    yield Figure("The same in BF16: of peak", 100 * rate / peak, "%", 70, 100)
    time_s = attention_s("deepseek-v3 --ep 16 --batch 256 --context 32768 --kv fp8")
    yield Figure("Latent attention, 256 decodes at 32,768", 1e3 * time_s, "ms", at_most=7)
    time_s = estimate(f"llama-3.1-70b --tp 4 --phase prefill --context 8192 {NARROW}")["time_s"]
    yield Figure("70B on 4 chips, 8,192 tokens in FP8", 1e3 * time_s, "ms", at_most=95)
    one, four = (estimate(f"{prefill} 131000 --cp {cp}")["time_s"] for cp in (1, 4))
    yield Figure("8B, 131,000 tokens: one chip over --cp 4", one / four, "x", 3.3)

    decode = "llama-3.1-8b --batch 16 --context 32000 --speculate"
    plain, checking = (estimate(f"{decode} {guesses}") for guesses in (0, 3))
    ratio = checking["time_s"] / plain["time_s"]
    yield Figure("Checking 3 guesses over none, at 32,000", ratio, "x", at_most=1.3)
    rate = plain["kv_bytes"] / plain["time_by_operation_s"]["attention"]
    share = 100 * rate / maiaray.load_system().hbm.bandwidth_bytes_per_s
    yield Figure("Decode attention: of HBM's rate", share, "%", 85, 100)

    with TemporaryDirectory() as folder:
        model = changed(folder, "deepseek-v3", num_hidden_layers=4, first_k_dense_replace=0)
        uniform, skewed, copied = (
            estimate(f"{model} --ep 32 --batch 2048 --routing {each}")["time_s"]
            for each in ("uniform", "skewed", "skewed --redundant-experts 32")
        )
        won = 100 * (skewed - copied) / (skewed - uniform)
        yield Figure("What 32 copies of experts win back of a skew", won, "%", 70)
        model = changed(folder, "llama-3.1-8b", max_position_embeddings=1 << 20)
        for layout in ("--cp 16", "--cp 4 --tp 4"):
            flags = f"{model} --phase prefill --context 1000000 {layout}"
            seconds, peak_bytes, _ = run_command("estimate", *flags.split())
            what = f"Estimating a million-token prefill, {layout}"
            yield Figure(what, seconds, "s", at_most=60, peak_bytes=peak_bytes)
