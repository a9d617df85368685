"""Greedy generation with real values."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maiaray.analysis.breakdown import time_by_operation
from maiaray.api.progress import progress_bar
from maiaray.api.session import Faults, Result, Session, require_count
from maiaray.errors import InputError, ProgramError
from maiaray.models.checkpoint import Checkpoint
from maiaray.models.config import ModelConfig
from maiaray.models.decoder import BEST_LOGITS, LOGITS, NEXT_TOKENS, POSITION, Step
from maiaray.models.deployment import Deployment, TokenLoader
from maiaray.models.source import fetch_model, load_config
from maiaray.models.tokenizer import TextCodec
from maiaray.models.weights import WeightLoader
from maiaray.runtime.orders import Loader
from maiaray.runtime.pod import Outcome
from maiaray.sim.clock import PS_PER_S
from maiaray.systems import Overrides, System, load_system
from maiaray.trace.words import Detail


@dataclass(frozen=True, kw_only=True)
class Generation(Result):
    text: str | None
    """None if the model has no tokenizer."""
    tokens: tuple[int, ...]
    """The model's own choices, even where others were forced."""
    prompt_tokens: tuple[int, ...]
    top_logits: tuple[dict[int, float], ...]
    ttft_s: float
    tpot_s: float | None
    """None if only one token was made."""
    kv_transfer_bytes: int
    ttft_by_operation_s: dict[str, float]
    tpot_by_operation_s: dict[str, float]


def generate(
    model: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    max_new_tokens: int = 16,
    tp: int = 1,
    chat: bool = False,
    prompt_tokens: Sequence[int] | None = None,
    force_tokens: Sequence[int] = (),
    top_logits: int = 0,
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    actors: int | str = "auto",
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "ops",
    seed: int = 0,
    progress: bool = False,
) -> Generation:
    """Run a checkpoint on `tp` chips until `max_new_tokens` or its end-of-text token.

    Each of `force_tokens` is fed to the next step in place of the model's own choice.
    """
    session = Session("generate", actors, out, detail, seed, faults)
    hardware = load_system(system, overrides, profile)
    _require_one_prompt(prompt, prompt_tokens, chat)
    # All that the config alone can refuse is refused before the weights are downloaded.
    config = load_config(model)
    max_new_tokens = require_count("--max-new-tokens", max_new_tokens, 1, config.max_context)
    top_logits = require_count("--top-logits", top_logits, 0, config.vocabulary)
    deployment = Deployment(config, hardware, tp)
    tp = deployment.tp
    require_fit = partial(deployment.programs, "decode", Step(1, 1, max_new_tokens))
    folder = fetch_model(model, progress=progress, before_download=require_fit)
    config = load_config(folder)
    weights = WeightLoader(Checkpoint.open(folder, config), config, tp)
    codec = TextCodec.open(folder) if prompt is not None or TextCodec.exists(folder) else None
    fed = _prompt_tokens(codec, prompt, prompt_tokens, chat, folder)
    forced = _valid_tokens("--force-tokens", force_tokens, config)
    fed = _valid_tokens("The prompt", fed, config)
    positions = len(fed) + max_new_tokens - 1
    if positions > config.max_context:
        raise InputError(
            f"A prompt of {len(fed)} tokens and {max_new_tokens} new ones pass the model's "
            f"context of {config.max_context}."
        )
    prefill = deployment.programs("prefill", Step(1, len(fed), positions))
    decode = deployment.programs("decode", Step(1, 1, positions))

    settings = {
        "model": str(model),
        "prompt": prompt,
        "chat": chat,
        "prompt_tokens": fed,
        "tp": tp,
        "max_new_tokens": max_new_tokens,
        "force_tokens": forced,
        "top_logits": top_logits,
    }
    reads = [NEXT_TOKENS, LOGITS if top_logits else BEST_LOGITS]
    tokens: list[int] = []
    logits: list[dict[int, float]] = []
    outcomes: list[Outcome] = []
    with (
        progress_bar("Generating", max_new_tokens, progress) as advance,
        session.open(hardware, tp, True, settings) as pod,
    ):
        programs, position = prefill, 0
        loaders: list[Loader] = [weights, TokenLoader(fed)]
        for step in range(max_new_tokens):
            outcome = pod.launch(programs, {POSITION: position}, loaders, reads)
            step_logits = _finite_values(outcome, reads[1])
            tokens.append(int(np.frombuffer(outcome.contents[0, NEXT_TOKENS], np.int32)[0]))
            if top_logits:
                best = np.argsort(-step_logits, kind="stable")[:top_logits]
                logits.append({int(token): float(step_logits[token]) for token in best})
            outcomes.append(replace(outcome, contents={}))
            advance()
            if step >= len(forced) and tokens[-1] in config.end_tokens:
                break
            programs, position = decode, len(fed) + step
            loaders = [TokenLoader([forced[step] if step < len(forced) else tokens[-1]])]
    first, *later = outcomes
    return session.conclude(
        Generation,
        text=None if codec is None else codec.decode(tokens),
        tokens=tuple(tokens),
        prompt_tokens=tuple(fed),
        top_logits=tuple(logits),
        ttft_s=first.end_ps / PS_PER_S,
        tpot_s=(later[-1].end_ps - first.end_ps) / len(later) / PS_PER_S if later else None,
        kv_transfer_bytes=0,
        ttft_by_operation_s=time_by_operation([first], hardware),
        tpot_by_operation_s=time_by_operation(later, hardware),
    )


def _require_one_prompt(prompt: str | None, tokens: Sequence[int] | None, chat: bool) -> None:
    if (prompt is None) == (tokens is None):
        raise InputError("Give either --prompt or --prompt-tokens.")
    if not isinstance(prompt, str | None):
        raise InputError(f"The prompt is text, not {prompt!r}. Give token ids as prompt_tokens.")
    if not len(prompt if tokens is None else tokens):  # type: ignore[arg-type]
        raise InputError("The prompt is empty. The model needs at least one token to continue.")
    if chat and prompt is None:
        raise InputError("--chat wraps a --prompt in the chat template, and cannot wrap tokens.")


def _prompt_tokens(
    codec: TextCodec | None,
    prompt: str | None,
    tokens: Sequence[int] | None,
    chat: bool,
    folder: Path,
) -> list[int]:
    if codec is None or prompt is None:
        return list(() if tokens is None else tokens)
    encoded = codec.encode_chat(prompt) if chat else codec.encode(prompt)
    if not encoded:
        raise InputError(f"The prompt is empty to the tokenizer in {folder}.")
    return encoded


def _valid_tokens(what: str, tokens: Sequence[int], config: ModelConfig) -> list[int]:
    for token in tokens:
        if not hasattr(token, "__index__") or not 0 <= token < config.vocabulary:
            raise InputError(
                f"{what} has the token {token!r}, but the model's are 0 to {config.vocabulary - 1}."
            )
    return [int(token) for token in tokens]


def _finite_values(outcome: Outcome, buffer: str) -> NDArray[np.float32]:
    """Every chip's part of a buffer of logits, side by side."""
    shards = (outcome.contents[chip, buffer] for chip in range(len(outcome.programs)))
    values = np.frombuffer(b"".join(shards), np.float32)
    if not np.isfinite(values).all():
        raise ProgramError("The logits are not finite. Check the checkpoint for NaN or infinity.")
    return values
