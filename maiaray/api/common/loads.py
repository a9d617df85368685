"""What `serve` and `plan` share about their requests: a log, or a recipe for some."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypedDict

from maiaray.api.common.counts import require_count, require_number, require_time_ps
from maiaray.errors import InputError, quote
from maiaray.models.loading.source import fetch_tokenizer
from maiaray.models.loading.tokenizer import TextCodec
from maiaray.models.spec.model import ModelSpec
from maiaray.serving.workload.logs import read_log
from maiaray.serving.workload.prompts import needs_tokenizer, tokenised
from maiaray.serving.workload.requests import MOST_REQUESTS, MOST_TOKENS, Requests
from maiaray.serving.workload.synthetic import Range, Recipe, generate_requests
from maiaray.systems.units import COUNT, parse_quantity

Count = int | str | Sequence[int]
Time = float | str | Sequence[float | str]
"""One value; or a range, as `LOW:HIGH` or a pair."""

_MOST_TURNS, _MOST_BURSTINESS = 100_000, 30


class LoadOptions(TypedDict, total=False):
    """docs/guides/serving.md explains each."""

    limit: int | None
    columns: str | None
    count: int | None
    input_tokens: Count | None
    output_tokens: Count | None
    prefix_tokens: int | None
    turns: Count | None
    turn_tokens: Count | None
    pause: Time | None
    burstiness: float | None


@dataclass(frozen=True)
class Load:
    limit: int | None = None
    columns: str | None = None
    count: int | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    prefix_tokens: int | None = None
    turns: Count | None = None
    turn_tokens: Count | None = None
    pause: Time | None = None
    burstiness: float | None = None

    def __post_init__(self) -> None:
        if self.burstiness is not None:
            require_number("--burstiness", self.burstiness, 0, _MOST_BURSTINESS)

    def requests(
        self, log: str | os.PathLike[str] | None, seed: int, is_paced: bool = True
    ) -> Requests:
        """Unless the caller sets the pace, a log must have times."""
        if log is None:
            return generate_requests(self.recipe(), seed)
        for each in fields(self):
            if (
                each.name not in ("limit", "columns", "burstiness")
                and getattr(self, each.name) is not None
            ):
                raise InputError(
                    f"--{each.name.replace('_', '-')} is for requests that are made up, so it does "
                    "not go with --requests. --limit takes a log's first requests."
                )
        limit = None if self.limit is None else require_count("--limit", self.limit, 1, 1 << 62)
        return read_log(log, limit, str(self.columns or ""), is_paced)

    def recipe(self) -> Recipe:
        if self.count is None or self.input_tokens is None or self.output_tokens is None:
            raise InputError(
                "Give a log with --requests, or all of --count, --input-tokens and --output-tokens."
            )
        if self.limit is not None:
            raise InputError("--limit takes the first of a log's requests. Here, lower --count.")
        if self.columns is not None:
            raise InputError("--columns names the columns of a log. Give that with --requests.")
        if self.turns is None and (self.turn_tokens is not None or self.pause is not None):
            raise InputError(
                "--turn-tokens and --pause are about an agent's --turns. Give those too."
            )
        inputs = _counts("--input-tokens", self.input_tokens, 1, MOST_TOKENS)
        turns = _counts("--turns", 1 if self.turns is None else self.turns, 1, _MOST_TURNS)
        return Recipe(
            require_count("--count", self.count, 1, MOST_REQUESTS // turns[1]),
            inputs,
            _counts("--output-tokens", self.output_tokens, 1, MOST_TOKENS),
            require_count("--prefix-tokens", self.prefix_tokens or 0, 0, inputs[0]),
            turns,
            _counts("--turn-tokens", self.turn_tokens or 0, 0, MOST_TOKENS),
            _range("--pause", self.pause or 0, lambda end: require_time_ps("--pause", end) // 1000),
        )


def with_token_ids(
    requests: Requests,
    model: str | os.PathLike[str],
    config: ModelSpec,
    values: bool,
) -> Requests:
    codec = None
    if needs_tokenizer(requests, values):
        try:
            codec = TextCodec.open(fetch_tokenizer(model))
        except InputError as error:
            raise InputError(
                f"The log's prompts are text, which needs a tokenizer. {error}"
            ) from None
    return tokenised(requests, codec, config.vocabulary)


def _counts(flag: str, given: Count, least: int, most: int) -> Range:
    def read(end: object) -> int:
        try:
            count = end if isinstance(end, Integral) else parse_quantity(str(end), COUNT)
        except InputError:
            raise InputError(
                f"{flag} takes a whole number, or a range such as 100:500; not {quote(str(given))}."
            ) from None
        return require_count(flag, int(count), least, most)

    return _range(flag, given, read)


def _range(flag: str, given: Count | Time, read: Callable[[float | str], int]) -> Range:
    ends: Any = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
    ends = given.split(":", 1) if isinstance(given, str) else ends
    least, most = read(ends[0]), read(ends[-1])
    if least > most:
        raise InputError(f"{flag} takes the lower end first, not {quote(str(given))}.")
    return least, most
