"""A checkpoint's multi-token head guesses what transformers' own layers give for it."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import maiaray
from maiaray.runner.drafter import Drafter
from tests.helpers.model_files import edit_json
from tests.helpers.paths import FIXTURES
from tests.helpers.small_setups import SMALL_CHIP

PROMPT = [*range(7, 30)]


@pytest.fixture
def folders(tmp_path):
    """The model with a head whose layer is like its last; and that layer as a model by itself."""
    model, alone = (shutil.copytree(FIXTURES / "deepseek-v3", tmp_path / n) for n in "ab")
    stored, random = load_file(model / "model.safetensors"), np.random.default_rng(0)
    stored = {n: each for n, each in stored.items() if ".layers.3." not in n}
    layer = {n.partition(".layers.2.")[2]: each for n, each in stored.items() if ".layers.2." in n}
    own = {
        f"{n}.weight": 1 + random.normal(0, 0.2, 40) for n in ("enorm", "hnorm", "shared_head.norm")
    }
    own["eh_proj.weight"] = random.normal(0, 80**-0.5, (40, 80))
    own["shared_head.head.weight"] = stored["lm_head.weight"][::-1]
    own = {name: each.astype(stored["lm_head.weight"].dtype) for name, each in own.items()}
    save_file(
        stored | {f"model.layers.3.{n}": t for n, t in (layer | own).items()},
        model / "model.safetensors",
    )
    ends = {"model.embed_tokens.weight": stored["model.embed_tokens.weight"]}
    ends["model.norm.weight"], ends["lm_head.weight"] = (
        own[f"shared_head.{n}.weight"] for n in ("norm", "head")
    )
    save_file(
        ends | {f"model.layers.0.{n}": t for n, t in layer.items()}, alone / "model.safetensors"
    )
    edit_json(alone / "config.json", num_hidden_layers=1, first_k_dense_replace=0)
    return model, alone, {name: torch.tensor(each.astype(np.float32)) for name, each in own.items()}


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "cp": 2, "chunk_tokens": 9}], ids=str)
@torch.no_grad()
def test_each_guess_has_the_logits_of_the_papers_formula(folders, layout, monkeypatch):
    execute, seen = Drafter._execute, []

    def watched(drafter, phase, chunks, guesses, previous):
        drafter.runner.sampling = drafter.runner.sampling._replace(return_logits=True)
        output = execute(drafter, phase, chunks, guesses, previous)
        if phase == "decode":
            seen.append((drafter._sequences[0].fed, list(guesses[0]), output.logits[0][-1]))
        return output

    monkeypatch.setattr(Drafter, "_execute", watched)
    *paths, own = folders
    options = {"speculate": 2, "draft": "mtp", "overrides": SMALL_CHIP, "actors": "none"}
    maiaray.generate(paths[0], prompt_tokens=PROMPT, max_new_tokens=5, **options, **layout)
    model, head = (
        transformers.AutoModelForCausalLM.from_pretrained(
            each, dtype=torch.float32, experts_implementation="eager"
        )
        for each in paths
    )

    def normed(name, rows):
        return torch.nn.functional.rms_norm(rows, (40,), own[f"{name}.weight"], 1e-5)

    errors = []
    for known, guesses, logits in seen:
        tokens, hidden = known[1:], model.model(torch.tensor([known[:-1]])).last_hidden_state
        for guess in (*guesses, None):
            embedded = model.model.embed_tokens(torch.tensor([tokens]))
            both = torch.cat([normed("enorm", embedded), normed("hnorm", hidden)], -1)
            last = head.model(inputs_embeds=both @ own["eh_proj.weight"].T).last_hidden_state[
                :, -1:
            ]
            tokens, hidden = [*tokens, guess], torch.cat([hidden, last], 1)
        wanted = head.lm_head(last)[0, 0].numpy()
        errors.append(np.abs(logits - wanted).mean() / wanted.std())
    assert len(seen) >= 5
    assert np.median(errors) < 0.03
    assert max(errors) < 0.2
