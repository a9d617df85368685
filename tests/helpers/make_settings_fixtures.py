"""Writes what transformers makes of generation configs and of tokens declared beside a tokenizer.

Run it as `python -m tests.make_settings_fixtures`. It needs torch and transformers.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from tests.helpers.paths import FIXTURES

FOLDER = FIXTURES / "checkpoints"
PROMPT, NEW_TOKENS = [5, 9, 17], 5
GENERATIONS = [
    (PROMPT, {"repetition_penalty": 1.5}),
    (PROMPT, {"suppress_tokens": [6], "begin_suppress_tokens": [43]}),
    (PROMPT, {"bad_words_ids": [[6, 6], [17, 43], [95]], "eos_token_id": 95}),
    (PROMPT, {"min_new_tokens": 2, "eos_token_id": [6, 43]}),
    (PROMPT, {"min_length": 5, "eos_token_id": 6}),
    (PROMPT, {"no_repeat_ngram_size": 2}),
    ([6, 6, 43, 6], {"encoder_no_repeat_ngram_size": 1}),
    ([8], {"forced_bos_token_id": 9, "forced_eos_token_id": 3, "begin_suppress_tokens": [9]}),
]
TEXT = "<b>hi <think> <x><y> <e>"
TOKENIZERS = [
    {"tokenizer_config.json": {"eos_token": "<e>", "bos_token": "<x>", "own_token": "<y>"}},
    {"tokenizer_config.json": {"additional_special_tokens": ["<y>", "<x>"], "pad_token": "<e>"}},
    {"tokenizer_config.json": {"bos_token": "<b>", "add_bos_token": True}},
    {
        "tokenizer_config.json": {"eos_token": "<x>"},
        "special_tokens_map.json": {"eos_token": {"content": "<e>"}},
        "added_tokens.json": {"<y>": 7, "<think>": 6, "<e>": 8},
    },
    {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"7": {"content": "<x>"}, "6": {"content": "<e>"}},
            "eos_token": "<e>",
            "extra_special_tokens": ["<y>"],
        },
        "special_tokens_map.json": {"bos_token": "<think>"},
    },
]


def generated(prompt, settings):
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(FOLDER / "repetition_penalty", Path(scratch, "model"))
        (folder / "generation_config.json").write_text(json.dumps(settings))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)
    return {"settings": settings, "prompt": prompt, "tokens": tokens[0, len(prompt) :].tolist()}


def tokenised(files):
    with TemporaryDirectory() as scratch:
        shutil.copy(FOLDER / "config_only_tokens" / "tokenizer.json", scratch)
        for name, values in files.items():
            Path(scratch, name).write_text(json.dumps(values))
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(scratch)
    tokens = tokenizer.encode(TEXT)
    decoded = tokenizer.decode(tokens, skip_special_tokens=True)
    return {"files": files, "text": TEXT, "tokens": tokens, "decoded": decoded}


if __name__ == "__main__":
    for name, cases in {
        "generations": [generated(*each) for each in GENERATIONS],
        "tokenizers": [tokenised(each) for each in TOKENIZERS],
    }.items():
        lines = ",\n".join(map(json.dumps, cases))
        (FOLDER / f"{name}.json").write_text(f"[\n{lines}\n]\n")
