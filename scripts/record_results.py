"""Record modelled times, digests and tokens, to show that a refactoring changed none of them.

    python scripts/record_results.py before.json                # on the old commit
    python scripts/record_results.py before.json --compare      # on the new one

It takes a minute or two. `--only TEXT` keeps the cases whose names contain that.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import maiaray

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SMALL = ("chip.clusters=2", "chip.tiles_per_cluster=2")
KEYS = ("time_s", "digest", "instructions", "tokens", "ttft_s", "tpot_s", "weight_bytes")
KEYS += ("kv_bytes", "kv_transfer_bytes", "largest_batch", "parameters", "formats", "experts")
UNNAMED = ("prompt_tokens", "cache", "overrides")

DENSE = ("llama-tied", "llama3-rope", "llama-biased", "mistral", "qwen2-bias", "qwen3")
SPARSE = ("mixtral", "qwen3-moe", "granite-moe", "deepseek-v3", "deepseek-lite", "gpt-oss")
OWN = {"gpt-neox": "gpt_neox.py", "gpt-neox-serial": "gpt_neox.py", "gemma2": "gemma2.py"}
LAYOUTS: list[dict[str, Any]] = [
    {"page_tokens": 5},
    {"tp": 3},
    {"tp": 4, "micro_batches": 2},
    {"pp": 2, "tp": 2, "micro_batches": 4, "first_chip": 46},
    {"replicas": 2, "pin": 0.3},
    {"system": "maia300", "overrides": ["chip.tiles_per_cluster=2"], "page_tokens": 3},
    {"prefill": "pp=2", "decode": "tp=3,replicas=2"},
]
EXPERT_LAYOUTS: list[dict[str, Any]] = [
    {"ep": 4},
    {"ep": 2, "tp": 4},
    {"ep": 4, "tp": 2, "micro_batches": 2},
    {"prefill": "tp=2", "decode": "ep=3,first-chip=48"},
]
FORMATS: list[tuple[str, dict[str, Any]]] = [
    *(("qwen3", {"weights": each}) for each in ("fp8", "fp8-block", "mxfp8", "mxfp6", "mxfp4")),
    *(("qwen3", {"kv": each, "decode": "tp=2", "prefill": "tp=1"}) for each in ("fp8", "mxfp4")),
    ("mixtral", {"weights": "mxfp4", "activations": "mxfp8", "ep": 2}),
    ("deepseek-v3-fp8", {"tp": 2, "kv": "fp8"}),
    ("gpt-oss-mxfp4", {"ep": 3}),
    ("qwen3", {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "tp": 2}),
]
ESTIMATES: list[tuple[str, dict[str, Any]]] = [
    ("llama-3.1-8b", {"batch": 16, "context": 4096, "weights": "fp8", "kv": "fp8"}),
    ("llama-3.2-1b", {"phase": "prefill", "context": 2048, "tp": 2, "pp": 2}),
    ("llama-3.2-1b", {"batch": 8, "system": "h100"}),
    ("smollm2-135m", {"system": "maia100"}),
    ("gpt-oss-120b", {"batch": 4, "ep": 2, "routing": "skewed"}),
    (str(FIXTURES / "deepseek-v3"), {"phase": "prefill", "batch": 3, "context": 90, "ep": 2}),
    (str(FIXTURES / "gpt-oss"), {"phase": "prefill", "prefill": "tp=2", "decode": "pp=2"}),
]
LOAD = {"count": 60, "input_tokens": "20:90", "output_tokens": "2:20", "rate": 30_000}
AGENTS = {"prefix_tokens": 16, "turns": 3, "turn_tokens": 9, "pause": "1ms", "kv_tokens": 1024}
FEW = {"count": 4, "output_tokens": 4, "values": True}
SERVINGS: list[tuple[str, dict[str, Any]]] = [
    ("llama-tied", {"replicas": 2, **AGENTS}),
    ("llama-tied", {"speculate": 2, "acceptance": 0.6, "pp": 2}),
    ("llama-tied", {"replicas": 2, "faults": "chip-down=1@1ms", "warm_up": 10}),
    ("gpt-oss", {"prefill": "tp=2", "decode": "ep=2"}),
    ("deepseek-v3", {"ep": 2}),
    ("llama-tied", FEW | AGENTS | {"kv_tokens": 256, "page_tokens": 16}),
    ("gpt-oss", FEW | {"prefill": "tp=1", "decode": "ep=2"}),
    ("deepseek-v3", FEW | {"tp": 2}),
]


def cases(cache: Path) -> Iterator[tuple[str, object, dict[str, Any]]]:
    prompts = [[n % 90 + 1 for n in range(0, 7 * length, 7)] for length in (150, 9, 1)]
    generation = {"prompt_tokens": prompts, "max_new_tokens": 3, "chunk_tokens": 79}
    generation["overrides"] = SMALL
    generations = [*product(DENSE + SPARSE, LAYOUTS), *product(SPARSE, EXPERT_LAYOUTS), *FORMATS]
    for (model, file), layout in product(OWN.items(), LAYOUTS[1::2]):
        generations.append((f"own/{model}", layout | {"family": f"workloads/families/{file}"}))
    for model, options in generations:
        yield "generate", FIXTURES / model, generation | options
    for model, options in ESTIMATES:
        yield "estimate", model, options
    engine = {"overrides": SMALL, "max_batch": 4, "chunk_tokens": 32, "cache": cache}
    for model, options in SERVINGS:
        yield "serve", FIXTURES / model, LOAD | engine | options
    for operation, chips in product(("all-reduce", "all-gather", "all-to-all"), (4, 7, 48)):
        yield "collective", operation, {"chips": chips, "size": "1MiB"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    recorded = json.loads(arguments.file.read_text()) if arguments.compare else {}
    ran = differ = 0
    with tempfile.TemporaryDirectory() as folder:
        for number, (command, subject, options) in enumerate(cases(Path(folder, "cache"))):
            shown = {key: each for key, each in options.items() if key not in UNNAMED}
            name = f"{command} {Path(str(subject)).name} {shown}"
            if arguments.only not in name:
                continue
            out = Path(folder, str(number))
            result = getattr(maiaray, command)(subject, actors="none", out=out, **options).to_json()
            found = json.loads(json.dumps({key: result.get(key) for key in KEYS}))
            ran += 1
            if found != recorded.setdefault(name, {} if arguments.compare else found):
                differ += 1
                before = recorded[name]
                print(name, {k: (before.get(k), v) for k, v in found.items() if v != before.get(k)})
    if not arguments.compare:
        arguments.file.write_text(json.dumps(recorded, indent=1))
    print(f"{ran - differ} passed, {differ} failed")
    return int(bool(differ) or not ran)


if __name__ == "__main__":
    sys.exit(main())
