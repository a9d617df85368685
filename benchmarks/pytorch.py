"""Unmodified transformers models through maiaray.torch: error, time and memory.

`python -m benchmarks.pytorch CASE` runs one, and prints what it found.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.commands import MODEL, timed_module
from benchmarks.report import Figure

CASES = {
    "SmolLM2": (MODEL, 1),
    "SmolLM2 on 4 chips": (MODEL, 4),
    "GPT-2": ("openai-community/gpt2", 1),
    "ViT-B/16": ("google/vit-base-patch16-224", 1),
    "ResNet-50": ("microsoft/resnet-50", 1),
}
IMAGE_MODELS = ("ViT-B/16", "ResNet-50")
FILES = ["config.json", "model.safetensors", "tokenizer*.json"]
TEXT = (
    "The planets of the solar system are Mercury, Venus, Earth, Mars, Jupiter, Saturn, Uranus and "
    "Neptune. The four nearest to the Sun are small and rocky, and the others are"
)


def measure() -> Iterator[Figure]:
    if not (find_spec("torch") and find_spec("transformers")):
        print("pytorch: NOT RUN. `make test-torch` installs what it needs.", file=sys.stderr)
        return
    for case, (name, _) in CASES.items():
        snapshot_download(name, allow_patterns=FILES)
        seconds, peak_bytes, found = timed_module("benchmarks.pytorch", case)
        ratio = found["error"] / found["bf16_error"]
        note = f"{found['error']:.2%} against {found['bf16_error']:.2%}"
        yield Figure(f"{case}: error over that of PyTorch's BF16", ratio, "x", at_most=2, note=note)
        note = f"{found['time_s'] * 1e3:.2f} ms modelled; the driver's CPU {found['cpu_s']:.0f} s"
        yield Figure(f"{case} through PyTorch: time", seconds, "s", at_most=180, note=note)
        yield Figure(f"{case} through PyTorch: memory", peak_bytes / 1e9, "GB", at_most=8)


def compare(case: str) -> dict[str, Any]:
    """Errors are the root mean square of the logits', over that of the FP32 logits."""
    import torch
    import transformers

    import maiaray.torch

    name, chips = CASES[case]
    folder = snapshot_download(name, allow_patterns=FILES, local_files_only=True)
    if case in IMAGE_MODELS:
        kind = transformers.AutoModelForImageClassification
        coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        inputs = {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bicubic")}
    else:
        kind = transformers.AutoModelForCausalLM
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    narrow = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    with torch.no_grad():
        exact = kind.from_pretrained(folder, dtype=torch.float32)(**inputs).logits
        model = kind.from_pretrained(folder, dtype=torch.bfloat16)
        theirs = model(**narrow).logits
    plan = {key: style for key, style in model.tp_plan.items() if "embed" not in key}
    sharding = {"chips": chips, "plan": plan, "actors": "per-chip"} if chips > 1 else {}
    with tempfile.TemporaryDirectory() as out:
        compiled = maiaray.torch.compile(model, narrow, out=out, **sharding)
        ours = compiled(**narrow).logits
    error, bf16_error = (float((x.float() - exact).norm() / exact.norm()) for x in (ours, theirs))
    return {
        "error": error,
        "bf16_error": bf16_error,
        "time_s": compiled.last_run.time_s,
        "instructions": compiled.last_run.instructions,
        "cpu_s": time.process_time(),
    }


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1])))
