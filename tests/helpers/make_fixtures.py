"""Write the tiny checkpoints in tests/fixtures, with transformers' answers for them.

The tests only read the results. To write them again, in an environment of its own:

    pip install torch transformers==5.27.1 gfloat
    python -m tests.helpers.make_fixtures [NAME...]
"""

import json
import shutil
import sys

import gfloat
import numpy as np
import torch
import transformers
from gfloat import formats
from safetensors.torch import load_file, save_file

from tests.helpers.paths import FIXTURES

PROMPT_LENGTHS = (1, 7, 150)
NEW_TOKENS = 4

COMMON = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    # No end token, so that every case runs for all its steps.
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}


def sized(family, width, ffn, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": width, "intermediate_size": ffn, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return getattr(transformers, f"{family}Config")(**COMMON | sizes | others)


def rope(theta, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | others}


def deepseek(**others):
    sizes = {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
    sizes |= {"v_head_dim": 10, "moe_intermediate_size": 14, "n_routed_experts": 12, "n_group": 3}
    sizes |= {"topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
    sizes |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
    return sized("DeepseekV3", 40, 54, 4, 4, 149, **sizes | others)


# Sizes are odd on purpose: they divide neither a tensor unit's block nor a tray.
CONFIGS = {
    "llama-tied": sized("Llama", 72, 101, 9, 3, 211, tie_word_embeddings=True),
    # Of the eight pairs, two keep their speed, two are blended and four are slowed.
    "llama3-rope": sized(
        "Llama",
        48,
        83,
        4,
        1,
        157,
        head_dim=16,
        **rope(
            100.0,
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=48,
        ),
    ),
    "qwen2-bias": sized("Qwen2", 60, 94, 6, 2, 173, **rope(1000.0)),
    "mistral": sized("Mistral", 40, 61, 4, 2, 139, sliding_window=37),
    # Whole MX blocks in each head and on each of two chips, for the narrow formats.
    "qwen3": sized("Qwen3", 160, 192, 4, 2, 131, head_dim=32),
    "mixtral": sized("Mixtral", 40, 29, 4, 2, 137, num_local_experts=5, num_experts_per_tok=2),
    "qwen3-moe": sized(
        "Qwen3Moe",
        36,
        43,
        4,
        1,
        151,
        head_dim=12,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=19,
    ),
    "granite-moe": sized(
        "GraniteMoe",
        48,
        17,
        4,
        2,
        163,
        tie_word_embeddings=True,
        num_local_experts=8,
        num_experts_per_tok=4,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=1.5,
    ),
    "deepseek-v3": deepseek(num_hidden_layers=3),
    "gpt-oss": sized(
        "GptOss",
        64,
        32,
        4,
        2,
        167,
        head_dim=16,
        num_hidden_layers=3,
        sliding_window=21,
        swiglu_limit=1.5,
        num_local_experts=6,
        num_experts_per_tok=2,
        rope_parameters=YARN | {"truncate": False},
    ),
    "llama-biased": sized(
        "Llama", 32, 46, 4, 2, 102, attention_bias=True, mlp_bias=True, rope_parameters=YARN
    ),
    "deepseek-lite": deepseek(
        q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, n_shared_experts=2
    ),
    # Windowed layers have two KV heads of 8. Full ones have one of 16, whose values are its keys.
    "gemma4": transformers.Gemma4TextConfig(
        **COMMON | {"num_hidden_layers": 4, "vocab_size": 127, "hidden_size": 40},
        intermediate_size=53,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_global_key_value_heads=1,
        global_head_dim=16,
        attention_k_eq_v=True,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=19,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1000.0,
                "partial_rotary_factor": 0.5,
            },
        },
        hidden_size_per_layer_input=0,
        final_logit_softcapping=6.0,
    ),
}
SHARD_SIZES = {"llama3-rope": "45KB"}
NARROWED = {
    "qwen3": ("fp8", "fp8-block", "mxfp8", "mxfp6", "mxfp4"),
    "mixtral": ("fp8", "mxfp4"),
    "deepseek-v3": ("fp8", "mxfp8"),
}
MX = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp6": formats.format_info_mxfp6_e2m3,
    "mxfp4": formats.format_info_mxfp4_e2m1,
}
FP8_BLOCK = (16, 8)
STORED_BUFFERS = ("correction_bias", "layer_scalar")
ROUTER_NOISE = 0.02
"""Several times what BF16 adds. Prompts whose last tokens it sends elsewhere are drawn again."""


def draw(name: str, shape: torch.Size) -> torch.Tensor:
    """transformers' own initial weights give flat logits, which would hide most mistakes."""
    noise = torch.randn(shape)
    if name.endswith(("norm.weight", "layer_scalar")):
        return 1 + 0.3 * noise
    if name.endswith("correction_bias"):
        return 0.1 * noise
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith("bias"):
        return 0.5 * noise
    gain = 1.0
    if "embed_tokens" in name or "lm_head" in name:
        gain = 2.0  # the standard deviation of the logits
    elif "q_proj" in name or "k_proj" in name:
        gain = 1.3  # attention picks out a few positions instead of averaging them all
    return gain * noise / shape[-1] ** 0.5


def in_fp8(matrix, block):
    """The codes, and a scale for each block that brings its largest value to FP8's."""
    rows, columns = block or matrix.shape
    bands = [band.split(columns, 1) for band in matrix.split(rows)]
    scales = torch.tensor([[part.abs().max() / 448 for part in band] for band in bands])
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
        : len(matrix), : matrix.shape[1]
    ]
    return (matrix / spread).to(torch.float8_e4m3fn), scales, spread


def in_mx(values, name):
    rows = values.reshape(-1, values.shape[-1]).double().numpy()
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 32)])
    blocks = [
        gfloat.quantize_block(MX[name], b, gfloat.compute_scale_amax)
        for b in padded.reshape(-1, 32)
    ]
    return (
        torch.tensor(np.reshape(blocks, padded.shape)[:, : rows.shape[1]])
        .float()
        .reshape(values.shape)
    )


def rounded(matrix, name):
    """To a format, or to FP8 in blocks of the shape `name`."""
    if name in MX:
        return in_mx(matrix, name)
    codes, _, spread = in_fp8(matrix, {"fp8": None, "fp8-block": (128, 128)}.get(name, name))
    return codes.float() * spread


def narrow(model, name):
    """Every layer's matrices but the routers. Each expert's gate, up and down is one of its own."""
    for key, tensor in model.named_parameters():
        if tensor.ndim == 3:
            matrices = [m for expert in tensor for m in expert.chunk(2 if "gate_up" in key else 1)]
        else:
            matrices = [tensor] * ("_proj" in key and tensor.ndim == 2)
        for matrix in matrices:
            matrix.copy_(rounded(matrix, name))


class NarrowCache(transformers.DynamicCache):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def update(self, keys, values, *arguments, **options):
        keys, values = (
            in_mx(each, self.name) if self.name in MX else each.to(torch.float8_e4m3fn).float()
            for each in (keys, values)
        )
        return super().update(keys, values, *arguments, **options)


def greedy_case(model, prompt: list[int], kv=None) -> dict:
    tokens, top_logits = [], []
    for _ in range(NEW_TOKENS):
        cache = {"cache": NarrowCache(kv)} if kv else {}
        best = model(torch.tensor([prompt + tokens]), **cache).logits[0, -1].topk(5)
        ids, logits = best.indices.tolist(), best.values.tolist()
        tokens.append(ids[0])
        top_logits.append({str(i): round(x, 3) for i, x in zip(ids, logits, strict=True)})
    return {"prompt_tokens": prompt, "tokens": tokens, "top_logits": top_logits}


def is_clear(model, case):
    """Whether noise in the routers' inputs leaves the choices of the last tokens as they are."""
    routers = [each for each in model.modules() if "Router" in type(each).__name__]

    def shake(_, inputs):
        return (inputs[0] * (1 + ROUTER_NOISE * torch.randn_like(inputs[0])), *inputs[1:])

    def chosen():
        found = []
        hooks = [
            r.register_forward_hook(
                lambda _, __, out: found.append(next(t for t in out if not t.is_floating_point()))
            )
            for r in routers
        ]
        model(torch.tensor([case["prompt_tokens"] + case["tokens"][:-1]]))
        for hook in hooks:
            hook.remove()
        return [each[-NEW_TOKENS - 1 :].sort().values.tolist() for each in found]

    expected, hooks = chosen(), [each.register_forward_pre_hook(shake) for each in routers]
    clear = all(chosen() == expected for _ in range(8 * bool(routers)))
    for hook in hooks:
        hook.remove()
    return clear


def write_cases(path, model, prompts, kv=None):
    cases = []
    for prompt in prompts:
        case = greedy_case(model, prompt, kv)
        while not is_clear(model, case):
            case = greedy_case(
                model, torch.randint(model.config.vocab_size, (len(prompt),)).tolist(), kv
            )
        cases.append(json.dumps(case))
    path.write_text("[\n" + ",\n".join(cases) + "\n]\n")


def load(folder):
    """From the files, so that the answers belong to them."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def quantised_copy(folder, suffix, quantisation, convert):
    """As such a release is stored. `convert` gives the tensors that replace one."""
    copy = folder.with_name(f"{folder.name}-{suffix}")
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": quantisation
    }
    (copy / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(name, tensor) or {name: tensor}
    save_file(
        {k: v.contiguous() for k, v in tensors.items()},
        copy / "model.safetensors",
        {"format": "pt"},
    )
    return copy


def as_fp8_blocks(name, tensor):
    if "_proj" in name:
        codes, scales, _ = in_fp8(tensor.float(), FP8_BLOCK)
        return {name: codes, f"{name}_scale_inv": scales}
    return None


def as_mxfp4(name, tensor):
    if not name.endswith("_proj"):
        return None
    blocks = in_mx(tensor.transpose(1, 2), "mxfp4").unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - 2
    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(blocks.abs() / 2 ** exponents[..., None], steps) + 8 * (blocks < 0)
    packed = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": packed.byte(), f"{name}_scales": (exponents + 127).byte()}


RELEASES = {
    "deepseek-v3": (
        "fp8",
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": FP8_BLOCK,
        },
        as_fp8_blocks,
    ),
    "gpt-oss": (
        "mxfp4",
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        as_mxfp4,
    ),
}


@torch.no_grad()
def write_fixture(name: str, seed: int) -> None:
    config, folder = CONFIGS[name], FIXTURES / name
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    shifts = [each for each in model.named_buffers() if each[0].endswith(STORED_BUFFERS)]
    for tensor_name, tensor in (*model.named_parameters(), *shifts):
        tensor.copy_(draw(tensor_name, tensor.shape))
        if name == "gemma4" and "q_norm" in tensor_name:
            tensor.mul_(
                len(tensor) ** -0.5
            )  # as a trained one must, since its scores are not scaled
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in PROMPT_LENGTHS]
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZES.get(name, "1GB"))
    (folder / "generation_config.json").unlink()

    model = load(folder)
    write_cases(folder / "reference.json", model, prompts)
    # Those of the last layer, where layers differ.
    frequencies = "full_attention_inv_freq" if name == "gemma4" else "inv_freq"
    facts = {
        "parameters": model.num_parameters(),
        "inverse_frequencies": getattr(model.model.rotary_emb, frequencies).tolist(),
    }
    (folder / "facts.json").write_text(json.dumps(facts) + "\n")
    for dtype in NARROWED.get(name, ()):
        if name == "qwen3" and dtype != "fp8-block":
            write_cases(folder / f"kv-{dtype}.json", model, prompts[-1:], dtype)
        narrowed = load(folder)
        narrow(narrowed, dtype)
        write_cases(folder / f"weights-{dtype}.json", narrowed, prompts[-1:])
    if name in RELEASES:
        suffix, quantisation, convert = RELEASES[name]
        copy = quantised_copy(folder, suffix, quantisation, convert)
        for key, tensor in model.named_parameters():
            if suffix == "mxfp4" and key.endswith("_proj"):
                tensor.copy_(in_mx(tensor.transpose(1, 2), suffix).transpose(1, 2))
        if suffix == "fp8":
            narrow(model, FP8_BLOCK)
        write_cases(copy / "reference.json", model, prompts[-1:])


if __name__ == "__main__":
    for seed, name in enumerate(CONFIGS):
        if name in (sys.argv[1:] or CONFIGS):
            write_fixture(name, seed)
