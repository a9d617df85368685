"""Write tests/fixtures/own: architectures that maiaray does not ship, and transformers' answers.

It runs in the environment that make_fixtures.py describes.
"""

import json
import shutil

import torch
import transformers

from tests.helpers.make_fixtures import PROMPT_LENGTHS, draw, load, rope, sized, write_cases
from tests.helpers.paths import FIXTURES

PARTLY = rope(100.0, partial_rotary_factor=0.5)
CONFIGS = {
    "gpt-neox": sized("GPTNeoX", 48, 77, 4, 4, 109, num_hidden_layers=3, **PARTLY),
    "gpt-neox-serial": sized("GPTNeoX", 32, 41, 4, 4, 101, use_parallel_residual=False, **PARTLY),
    "gemma2": sized(
        "Gemma2",
        36,
        47,
        4,
        2,
        113,
        head_dim=12,
        sliding_window=19,
        query_pre_attn_scalar=9,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=9.0,
    ),
    "gpt2": transformers.GPT2Config(
        vocab_size=107,
        n_positions=161,
        n_embd=40,
        n_inner=53,
        n_layer=2,
        n_head=4,
        bos_token_id=None,
        eos_token_id=None,
    ),
    "cohere": sized("Cohere", 40, 43, 4, 2, 103, logit_scale=0.7, **rope(100.0)),
    "olmo": sized("Olmo", 32, 39, 4, 2, 97),
    "phi": sized("Phi", 48, 45, 4, 2, 127, qk_layernorm=True, **PARTLY),
}
SPELLINGS = {"ln_1": "norm", "ln_2": "norm", "ln_f": "norm", "wte": "embed_tokens"}
SPELLINGS |= {"embed_out": "lm_head"}
"""`draw` goes by Llama's names."""


@torch.no_grad()
def write_fixture(name: str, seed: int) -> None:
    config, folder = CONFIGS[name], FIXTURES / "own" / name
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    for key, tensor in model.named_parameters():
        spelt = ".".join(SPELLINGS.get(part, part) for part in key.split("."))
        tensor.copy_(draw(spelt, tensor.shape) - int(name == "gemma2" and "norm" in key))
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in PROMPT_LENGTHS]
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    model = load(folder)
    write_cases(folder / "reference.json", model, prompts)
    (folder / "facts.json").write_text(json.dumps({"parameters": model.num_parameters()}) + "\n")


if __name__ == "__main__":
    for seed, name in enumerate(CONFIGS):
        write_fixture(name, seed)
