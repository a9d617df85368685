"""What each column of a log means, from its name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from maiaray.errors import InputError
from maiaray.inputs.textrows import plain
from maiaray.systems.units import quote


class Meaning(Enum):
    TIME = "time of arrival"
    INPUT = "input length"
    OUTPUT = "output length"
    BLOCKS = "prompt's blocks"
    PROMPT = "prompt"
    PROMPT_TOKENS = "prompt's tokens"
    SESSION = "session"
    ID = "request's id"
    PARENT = "parent"
    PAUSE = "pause"


@dataclass(frozen=True)
class Layout:
    places: dict[Meaning, int]
    time_digits: int | None
    """A time of 1 is `10**time_digits` ns. None where only its magnitude can tell."""
    pause_digits: int


UNIT_DIGITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 9),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 6),
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs", "microseconds"), 3),
    **dict.fromkeys(("ns", "nanoseconds"), 0),
}

_UNIT = f"(?P<unit>{'|'.join(UNIT_DIGITS)})?"
_PATTERNS = {
    Meaning.TIME: re.compile(f"(?:timestamp|arrivedat|arrival|arrivaltime)(?:utc)?{_UNIT}"),
    Meaning.INPUT: re.compile("(?:context|request|numprefill|input)tokens|inputlength"),
    Meaning.OUTPUT: re.compile(
        "(?:generated|response|numdecode|output|completion)tokens|outputlength"
    ),
    Meaning.BLOCKS: re.compile("hashids"),
    Meaning.PROMPT: re.compile("prompt"),
    Meaning.PROMPT_TOKENS: re.compile("prompttokens|prompttokenids"),
    Meaning.SESSION: re.compile("(?:session|conversation)(?:id)?|(?:conv|thread)id"),
    Meaning.ID: re.compile("(?:request|req)?id"),
    Meaning.PARENT: re.compile("parent(?:request|req)?(?:id)?"),
    Meaning.PAUSE: re.compile(
        f"(?:(?:tool(?:call)?)?pause(?:time)?|tool(?:call)?(?:time|wait|delay)|thinktime){_UNIT}"
    ),
}
# These are the time of arrival only where no column says so more clearly.
_VAGUE_TIME = re.compile(f"(?:time|t|ts|date|datetime|created|createdat|starttime){_UNIT}")
_TIME_LIKE = re.compile("arriv|time|date$|^start|^sent(at)?$|submit|creat|receiv|edat$")
_OWN_OUTPUTS = ("outputtokens", "completiontokens")
# Three formats call their time `timestamp`; the other columns tell its unit.
_TIMESTAMP_DIGITS = {("inputlength", "outputlength"): 6, ("requesttokens", "responsetokens"): 9}
_FORMATS = """\
  maiaray   arrival_s, input_tokens, output_tokens
  Azure     TIMESTAMP, ContextTokens, GeneratedTokens
  Mooncake  timestamp, input_length, output_length, hash_ids
  BurstGPT  Timestamp, Request tokens, Response tokens
  Vidur     arrived_at, num_prefill_tokens, num_decode_tokens"""
_MOST_SHOWN = 20


def meaning_of(name: str) -> Meaning | None:
    key = plain(name)
    return next((meaning for meaning, known in _PATTERNS.items() if known.fullmatch(key)), None)


def may_be_read(name: str) -> bool:
    return meaning_of(name) is not None or any(
        (_VAGUE_TIME.fullmatch(plain(name)), _TIME_LIKE.search(plain(name)))
    )


def has_lengths(meanings: Iterable[Meaning | None]) -> bool:
    found = set(meanings)
    inputs = {Meaning.INPUT, Meaning.PROMPT, Meaning.PROMPT_TOKENS}
    return Meaning.OUTPUT in found and bool(found & inputs)


def find_layout(names: Sequence[str], where: str) -> Layout:
    keys = [plain(name) for name in names]
    found: dict[Meaning, list[int]] = {}
    for place, name in enumerate(names):
        if meaning := meaning_of(name):
            found.setdefault(meaning, []).append(place)
    if vague := [place for place, key in enumerate(keys) if _VAGUE_TIME.fullmatch(key)]:
        found.setdefault(Meaning.TIME, vague)
    if Meaning.PARENT not in found:
        found.pop(Meaning.ID, None)
    if not has_lengths(found):
        lacking = Meaning.INPUT if Meaning.OUTPUT in found else Meaning.OUTPUT
        raise _unknown(names, lacking, where)
    for meaning, (first, *others) in found.items():
        if others:
            raise one_meaning(names[first], names[others[0]], meaning, where)
    places = {meaning: first for meaning, (first,) in found.items()}
    used = {meaning: keys[place] for meaning, place in places.items()}
    if Meaning.TIME not in used:
        if used[Meaning.OUTPUT] not in _OWN_OUTPUTS:
            raise _unknown(names, Meaning.TIME, where)
        for name in names:
            if meaning_of(name) is None and _TIME_LIKE.search(plain(name)):
                raise InputError(
                    f"{where}: no column gives the time of arrival, unless {quote(name)} does. "
                    "If so, name it `timestamp` or `arrival_s`. If not, remove it."
                )
    pause = _PATTERNS[Meaning.PAUSE].fullmatch(used.get(Meaning.PAUSE, ""))
    return Layout(places, _time_digits(used), UNIT_DIGITS[(pause and pause["unit"]) or "s"])


def one_meaning(first: str, second: str, meaning: Meaning, where: str) -> InputError:
    return InputError(
        f"{where}: the columns {quote(first)} and {quote(second)} both give the {meaning.value}. "
        "Remove or rename one."
    )


def _time_digits(used: dict[Meaning, str]) -> int | None:
    key = used.get(Meaning.TIME, "")
    match = _PATTERNS[Meaning.TIME].fullmatch(key) or _VAGUE_TIME.fullmatch(key)
    # The `s` of a plural is no unit.
    if match and match["unit"] and key != "timestamps":
        return UNIT_DIGITS[match["unit"]]
    if key == "arrivedat":
        return UNIT_DIGITS["s"]
    if key == "timestamp":
        return _TIMESTAMP_DIGITS.get((used.get(Meaning.INPUT, ""), used[Meaning.OUTPUT]))
    return None


def _unknown(names: Sequence[str], lacking: Meaning, where: str) -> InputError:
    shown = ", ".join(map(quote, names[:_MOST_SHOWN])) + (", ..." * (len(names) > _MOST_SHOWN))
    return InputError(
        f"{where}: no column gives the {lacking.value}. Found {shown or 'no columns'}. "
        f"The formats known are:\n{_FORMATS}"
    )
