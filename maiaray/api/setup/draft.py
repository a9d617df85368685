"""From `--speculate` and `--draft` to a draft on the model's chips, and its weights."""

from dataclasses import replace
from pathlib import Path

from maiaray.api.options.shared import File
from maiaray.api.setup.model import MULTI_TOKEN, ModelSetup
from maiaray.errors import InputError
from maiaray.models.loading.checkpoint import Checkpoint
from maiaray.models.loading.random_weights import RandomWeights
from maiaray.models.loading.source import fetch_model
from maiaray.runner.drafter import Draft, draft_job
from maiaray.runner.job import Job
from maiaray.runner.weight_loading import Weights

_VOCABULARY_PADDING = 0.01
"""Models with one tokenizer may differ by that share."""


class DraftSetup:
    def __init__(self, setup: ModelSetup, draft: File | None, guesses: int, forced: bool) -> None:
        if (draft is None) == bool(guesses):
            raise InputError(
                "Give both --speculate, the guesses in a step, and --draft, which makes them: a "
                f"model, or {MULTI_TOKEN} for the checkpoint's multi-token head."
            )
        if guesses and forced:
            raise InputError("--force-tokens leaves nothing for --speculate to guess. Give one.")
        if guesses and setup.options["pin"]:
            raise InputError("--pin takes the SRAM that a --draft needs. Give one.")
        self._setup, self._source, self._guesses = setup, draft, guesses

    def beside(self, job: Job) -> Draft | None:
        """From configs alone."""
        return None if self._source is None else self._draft(job, self._source)

    def loaded(
        self, job: Job, weights: Weights, folder: Path, longest: int, progress: bool
    ) -> tuple[Draft, Weights]:
        """`weights` and `folder` are the model's."""
        assert self._source is not None
        source, is_random = self._source, isinstance(weights, RandomWeights)
        if source != MULTI_TOKEN and not is_random:
            source = folder = fetch_model(source, progress=progress, family=self._setup.family_file)
        draft = self._draft(job, source)
        config = draft.job.config
        if longest > config.max_context:
            raise InputError(
                f"The draft model takes {config.max_context:,} tokens, and a sequence may reach "
                f"{longest:,}."
            )
        if is_random:
            return draft, weights
        return draft, Checkpoint.open(folder, config, draft.job.options.quantisation.kv)

    def _draft(self, job: Job, source: File) -> Draft:
        config, wanted = self._setup.draft_config(job.config, source), job.config.vocabulary
        if abs(config.vocabulary - wanted) > _VOCABULARY_PADDING * wanted:
            raise InputError(
                f"The draft model has a vocabulary of {config.vocabulary:,}, and the model of "
                f"{wanted:,}. Give a --draft with the same tokenizer."
            )
        if config.vocabulary == wanted and not config.multi_token:
            # It guesses best under the model's own penalties and bans.
            config = replace(
                config, generation=job.config.generation, end_tokens=job.config.end_tokens
            )
        return Draft(draft_job(config, job), self._guesses)
