"""The README's lines of PyTorch."""

import torch
import transformers

import maiaray
from tests.helpers.manual import run_manual


def test_the_readmes_code_runs():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    inputs = {"input_ids": torch.tensor([[1, 2, 3]])}
    names = run_manual("README.md", 1, maiaray=maiaray, model=model, inputs=inputs)
    assert names["compiled"].last_run.time_s > 0
