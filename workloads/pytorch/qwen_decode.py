"""A decode step of Qwen 2.5 7B through PyTorch, against the built-in family. It needs no weights.

python workloads/pytorch/qwen_decode.py
"""

import re

import torch
import transformers

import maiaray.torch

CONTEXT = 16_384
PARTS = {
    "Feed-forward multiplies": "(gate|up|down)_proj|^gate and up|^down",
    "Attention's multiplies": "[qkvo]_proj|^qkv|^attention output",
    "Attention": "attention$",
    "Rotary embedding and KV write": "self_attn|^rotary|^KV write",
    "Norms and residual sums": r"norm|layers\.\d+/add",
    "SwiGLU": "mlp",
    "Logits": "lm_head|^logits",
    "Launch and the rest": "",
}
"""Each takes the operations, of either route, that no earlier one has."""


def through_pytorch(fuse: bool, layers: int = 28) -> maiaray.KernelRun:
    config = transformers.Qwen2Config(
        vocab_size=151_936,
        hidden_size=3584,
        intermediate_size=18_944,
        num_hidden_layers=layers,
        num_attention_heads=28,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        cache = transformers.DynamicCache(config=config)
        for layer in range(layers):
            cache.update(*torch.empty(2, 1, 4, CONTEXT - 1, 128, dtype=torch.bfloat16), layer)
        inputs = {"input_ids": torch.zeros(1, 1, dtype=torch.long), "cache": cache}
    compiled = maiaray.torch.compile(model, inputs, fuse=fuse, detail="ops")
    compiled(**inputs)
    return compiled.last_run


def by_part(step: maiaray.KernelRun | maiaray.Estimate) -> dict[str, float]:
    seconds = dict.fromkeys(PARTS, 0.0)
    for operation, time_s in step.time_by_operation_s.items():
        seconds[next(part for part in PARTS if re.search(PARTS[part], operation))] += time_s
    return seconds


if __name__ == "__main__":
    built_in = maiaray.estimate("qwen2.5-7b", context=CONTEXT)
    steps = [through_pytorch(fuse=False), through_pytorch(fuse=True), built_in]
    rows = {part: [by_part(step)[part] * 1e6 for step in steps] for part in PARTS}
    rows["The step"] = [step.time_s * 1e6 for step in steps]
    rows["Tokens per second"] = [1 / step.time_s for step in steps]
    print(f"{'Microseconds':30}{'Unfused':>10}{'Fused':>10}{'Built in':>10}")
    for name, figures in rows.items():
        print(f"{name:30}" + "".join(f"{each:10,.0f}" for each in figures))
