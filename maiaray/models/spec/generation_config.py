"""The settings of Hugging Face's generation config that change which token is the best.

Their meanings are those of transformers' logits processors. Sampling goes by flags alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from maiaray.errors import InputError
from maiaray.inputs.json_fields import Fields
from maiaray.kernels.vocabulary import BANNED, SEEN
from maiaray.models.spec.rope import MOST_CONTEXT

_NOT_COMPUTED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "stop_strings": None,
    "token_healing": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "force_bos_token_to_be_generated": None,
}
"""Each with the value that changes nothing."""

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class GenerationConfig:
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    """For a decoder, the n-grams of the prompt."""
    bad_words_ids: tuple[Tokens, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    refusal: str = field(default="", compare=False, repr=False)
    """Of a setting that is not computed. Only a run that makes tokens minds it."""

    @property
    def marks_tokens(self) -> bool:
        return self != GenerationConfig()

    def require_computable(self) -> None:
        if self.refusal:
            raise InputError(self.refusal)

    def marks(
        self, tokens: Sequence[int], prompt: int, most_new: int, ends: Tokens, vocabulary: int
    ) -> NDArray[np.uint8]:
        """What follows from `tokens` for each candidate to be the next. `prompt` is a length."""
        marks, length = np.zeros(vocabulary, np.uint8), len(tokens)

        def ban(banned: Sequence[int]) -> None:
            marks[[each for each in banned if 0 <= each < vocabulary]] = BANNED

        marks[list(tokens)] = SEEN
        ban(_repeats(tokens, tokens, self.no_repeat_ngram_size))
        ban(_repeats(tokens, tokens[:prompt], self.encoder_no_repeat_ngram_size))
        for words in self.bad_words_ids:
            if len(words) > 1 or words[0] not in ends:
                ban(_repeats(tokens, words, len(words)))
        if length < max(self.min_length, prompt + self.min_new_tokens):
            ban(ends)
        for forced, due in (
            (self.forced_bos_token_id, 1),
            (self.forced_eos_token_id, prompt + most_new - 1),
        ):
            if forced and length == due:
                marks[:] = BANNED
                # Forced tokens tie, and the lowest wins.
                marks[min(set(forced) - set(self.suppress_tokens) or forced)] = 0
        ban(self.suppress_tokens)
        if length == prompt + (prompt == 1 and bool(self.forced_bos_token_id)):
            ban(self.begin_suppress_tokens)
        return marks


def read_generation_config(fields: Fields, vocabulary: int) -> GenerationConfig:
    def length(key: str) -> int:
        return fields.count(key, MOST_CONTEXT, 0, least=0)

    def tokens(key: str, given: object = None) -> Tokens:
        value = fields.get(key, []) if given is None else given
        listed = {key: value if isinstance(value, list) else [value]}
        return tuple(replace(fields, values=listed).numbers(key, 0, vocabulary - 1))

    words = fields.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(each and isinstance(each, list) for each in words):
        raise fields.invalid("bad_words_ids", "a list of lists of token ids")
    advice = "Give --no-generation-config to choose tokens without the checkpoint's settings."
    refused = [key for key, idle in _NOT_COMPUTED.items() if (fields.get(key) or idle) != idle]
    return GenerationConfig(
        fields.number("repetition_penalty", 1e-6, 1e6, 1),
        length("no_repeat_ngram_size"),
        length("encoder_no_repeat_ngram_size"),
        tuple(tokens("bad_words_ids", each) for each in words),
        length("min_length") if fields.get("min_new_tokens") is None else 0,
        length("min_new_tokens"),
        tokens("forced_bos_token_id"),
        tokens("forced_eos_token_id"),
        tokens("suppress_tokens"),
        tokens("begin_suppress_tokens"),
        str(fields.unsupported(refused[0], advice)) if refused else "",
    )


def _repeats(tokens: Sequence[int], earlier: Sequence[int], size: int) -> list[int]:
    """The next tokens with which `tokens` would end in `size` that are also a run of `earlier`."""
    if not 0 < size <= min(len(earlier), len(tokens) + 1):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(earlier), size)
    matching = (runs[:, :-1] == tokens[len(tokens) + 1 - size :]).all(1)
    return list(runs[matching, -1].tolist())


def read_end_tokens(fields: Fields) -> tuple[int, ...]:
    value = fields.get("eos_token_id", [])
    listed = value if isinstance(value, list) else [value]
    tokens = tuple(token for token in listed if type(token) is int)
    if len(tokens) != len(listed):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return tokens
