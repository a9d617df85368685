"""Write the tiny checkpoints in tests/fixtures, with transformers' answers for them.

The tests only read the results. To write them again, in an environment of its own:

    pip install torch==2.13.0 transformers==5.27.1
    python tests/make_fixtures.py
"""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config

FIXTURES = Path(__file__).parent / "fixtures"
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
# Sizes are odd on purpose: they divide neither a tensor unit's block nor a tray.
CONFIGS = {
    "llama-tied": LlamaConfig(
        hidden_size=72,
        intermediate_size=101,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=211,
        tie_word_embeddings=True,
        **COMMON,
    ),
    "llama3-rope": LlamaConfig(
        hidden_size=48,
        intermediate_size=83,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=16,
        vocab_size=157,
        tie_word_embeddings=False,
        # Of the eight pairs, two keep their speed, two are blended and four are slowed.
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        },
        **COMMON,
    ),
    "qwen2-bias": Qwen2Config(
        hidden_size=60,
        intermediate_size=94,
        num_attention_heads=6,
        num_key_value_heads=2,
        vocab_size=173,
        tie_word_embeddings=False,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        **COMMON,
    ),
}
SHARD_SIZES = {"llama3-rope": "45KB"}


def draw(name: str, shape: torch.Size) -> torch.Tensor:
    """transformers' own initial weights give flat logits, which would hide most mistakes."""
    noise = torch.randn(shape)
    if name.endswith("norm.weight"):
        return 1 + 0.3 * noise
    if name.endswith("bias"):
        return 0.5 * noise
    gain = 1.0
    if "embed_tokens" in name or "lm_head" in name:
        gain = 2.0  # the standard deviation of the logits
    elif "q_proj" in name or "k_proj" in name:
        gain = 1.3  # attention picks out a few positions instead of averaging them all
    return gain * noise / shape[1] ** 0.5


def greedy_case(model, prompt: list[int]) -> dict:
    tokens, top_logits = [], []
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([prompt + tokens])).logits[0, -1].topk(5)
        ids, logits = best.indices.tolist(), best.values.tolist()
        tokens.append(ids[0])
        top_logits.append({str(i): round(x, 3) for i, x in zip(ids, logits, strict=True)})
    return {"prompt_tokens": prompt, "tokens": tokens, "top_logits": top_logits}


@torch.no_grad()
def write_fixture(name: str, seed: int) -> None:
    config, folder = CONFIGS[name], FIXTURES / name
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    for tensor_name, tensor in model.named_parameters():
        tensor.copy_(draw(tensor_name, tensor.shape))
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in PROMPT_LENGTHS]
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZES.get(name, "1GB"))
    (folder / "generation_config.json").unlink()

    # Loaded back, so that the answers belong to the files.
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    cases = [json.dumps(greedy_case(model, prompt)) for prompt in prompts]
    (folder / "reference.json").write_text("[\n" + ",\n".join(cases) + "\n]\n")
    facts = {
        "parameters": model.num_parameters(),
        "inverse_frequencies": model.model.rotary_emb.inv_freq.tolist(),
    }
    (folder / "facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    for seed, name in enumerate(CONFIGS):
        write_fixture(name, seed)
