"""Writes docs/reference/flags.md from the declarations in maiaray/api/options/."""

import re
from collections.abc import Iterator
from pathlib import Path

from maiaray.api.options.option import REQUIRED, Option, options_in
from maiaray.api.options.registry import COMMANDS, Command
from maiaray.api.options.shared import GROUPS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/flags.md"

INTRODUCTION = """\
# Flags

<!-- Written by `make docs` from maiaray/api/options/. -->

Each command's own flags come first, then the [shared groups](#shared-groups). Defaults are in
parentheses, and a switch is otherwise off. Every command takes `--json`, which prints one JSON
object and nothing else. Flags are also [Python keywords](python.md) and keys of workload files.
"""


def entry(name: str, option: Option) -> str:
    if option.positional:
        form = f"`{(option.metavar or name).upper()}{'...' * option.repeats}`"
    else:
        form = ", ".join(
            f"`{f'{flag} {option.placeholder}'.strip()}`" for flag in option.flags(name)
        )
    is_required = option.default is REQUIRED and not option.positional
    default = "required" if is_required else option.default_text
    text = re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", option.description)
    return f"- {form}{f' ({default})' * bool(default)}: {text}"


def section_of(name: str, command: Command) -> Iterator[str]:
    yield f"## {name}\n\n{command.summary}\n"
    groups = [group for group in GROUPS if command.has(group)]
    shared = {key: each for group in groups for key, each in options_in(group).items()}
    if name == "sweep":
        yield "It also takes the flags of [run](#run), except `--assembly`.\n"
        shared, groups = COMMANDS["run"].parameters, []
    for key, option in command.parameters.items():
        if option.is_flag and option != shared.get(key):
            yield entry(key, option)
    if groups:
        links = (f"[{g.__doc__}](#{title_of(g).lower().replace(' ', '-')})" for g in groups)
        yield f"\nGroups: {', '.join(links)}."
    yield ""


def title_of(group: type) -> str:
    return f"{group.__doc__} flags"


def page() -> str:
    lines = [INTRODUCTION]
    for name, command in COMMANDS.items():
        lines += section_of(name, command)
    lines.append("## Shared groups\n")
    for group in GROUPS:
        entries = [entry(name, each) for name, each in options_in(group).items() if each.is_flag]
        lines += [f"### {title_of(group)}\n", *entries, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
