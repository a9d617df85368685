"""The tokens that a tokenizer declares outside tokenizer.json, gathered as transformers does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maiaray.inputs.json_fields import Fields

SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"

_USUAL_NAMES = tuple(f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_DECODER, _EXTRA = "added_tokens_decoder", "extra_special_tokens"
_MOST_ID = 2**32

Token = dict[str, Any]
"""The arguments of tokenizers' AddedToken."""


@dataclass(frozen=True)
class Declared:
    settings: Fields
    numbered: list[Token]
    """In the order of their ids."""
    named: dict[str, Token]
    """By the names that a chat template knows them by."""
    extra: list[Token]

    def beyond(self, present: set[str]) -> list[Token]:
        """What to add to a tokenizer that has added these, in the order that gives their ids."""
        special = {each["content"] for each in self.named.values()}
        # Only the newer format overrides how tokenizer.json matches a token.
        overrides = self.settings.get(_DECODER) is not None
        tokens = {
            each["content"]: each | {"special": True} if each["content"] in special else each
            for each in self.numbered
            if overrides or each["content"] not in present
        }
        for each in (*self.named.values(), *self.extra):
            if each["content"] not in present:
                tokens.setdefault(each["content"], each)
        return list(tokens.values())


def read_declared(folder: Path) -> Declared:
    settings = _read_if_present(folder / SETTINGS_FILE)
    # `added_tokens_decoder` took the place of the two older files.
    older = settings.get(_DECODER) is None
    places = [settings, *([_read_if_present(folder / SPECIAL_TOKENS_FILE)] if older else [])]
    named: dict[str, Token] = {}
    extra: list[Token] = []
    for place in places:
        for key, value in place.values.items():
            if key.endswith("_token") and isinstance(value, str | dict):
                named[key] = _token(place, key, value, special=True)
        key = _EXTRA if place.get(_EXTRA) else "additional_special_tokens"
        listed = place.get(key, [])
        if isinstance(listed, dict):
            named |= {name: _token(place, key, each, special=True) for name, each in listed.items()}
        elif isinstance(listed, list):
            extra += [_token(place, key, each, special=True) for each in listed]
        else:
            raise place.invalid(key, "a list of tokens")
    named = {name: named[name] for name in (*_USUAL_NAMES, *named) if name in named}
    if older:
        added = _read_if_present(folder / ADDED_TOKENS_FILE)
        special = {each["content"] for each in (*named.values(), *extra)}
        by_id = {
            added.count(text, _MOST_ID, least=0): _token(added, text, text, text in special)
            for text in added.values
        }
    else:
        entries = settings.section(_DECODER).values
        if not all(each.isdecimal() and len(each) <= 10 for each in entries):
            raise settings.invalid(_DECODER, "an object whose keys are token ids")
        by_id = {int(n): _token(settings, _DECODER, each, False) for n, each in entries.items()}
    return Declared(settings, [by_id[each] for each in sorted(by_id)], named, extra)


def _read_if_present(path: Path) -> Fields:
    return Fields.read(path) if path.exists() else Fields({}, str(path))


def _token(fields: Fields, key: str, value: object, special: bool) -> Token:
    given = value if isinstance(value, dict) else {"content": value}
    if not isinstance(given.get("content"), str):
        raise fields.invalid(key, "made of tokens: strings, or objects with a `content`")
    flags = {name: bool(given[name]) for name in _FLAGS if name in given}
    special = special or flags.get("special", False)
    return {"content": given["content"], "normalized": not special, **flags, "special": special}
