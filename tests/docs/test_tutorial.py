"""The tutorial's commands print what it says, for the file that a reader has by then."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from maiaray.cli.main import main
from tests.helpers.paths import ROOT

PAGE = (ROOT / "docs/guides/tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def commands() -> list[tuple[str, str, list[str]]]:
    """For each command on the page: multiply.py so far, the command, and the lines shown."""
    found, script = [], ""
    for language, text in BLOCKS:
        if language == "python":
            script += "\n\n" * bool(script) + text
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            before, matched, after = script.rpartition(old)
            assert matched
            script = before + new + after
        elif language == "console":
            for session in text.split("$ maiaray ")[1:]:
                command, *shown = session.splitlines()
                found.append((script, command, [line for line in shown if line]))
    return found


COMMANDS = commands()


def words(line: str) -> list[str]:
    return NUMBER.sub("#", line).split()


def numbers(line: str) -> list[float]:
    return [float(each.replace(",", "")) for each in NUMBER.findall(line)]


@pytest.mark.parametrize(("script", "command", "shown"), COMMANDS, ids=range(len(COMMANDS)))
def test_a_command_prints_what_the_page_shows(
    script: str,
    command: str,
    shown: list[str],
    capsys: pytest.CaptureFixture[str],
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    """The page leaves lines out, and its numbers may be 1% off."""
    Path("multiply.py").write_text(script)
    monkeypatch.setattr(sys, "argv", ["maiaray", *shlex.split(command)])
    with pytest.raises(SystemExit) as ended:
        main()
    printed = "".join(capsys.readouterr()).replace(f"{Path.cwd()}/", "")
    assert shown
    for line in shown:
        alike = [numbers(each) for each in printed.splitlines() if words(each) == words(line)]
        assert pytest.approx(numbers(line), rel=0.01) in alike, f"{line}\nis not in\n{printed}"
    assert ended.value.code == ("accumulate=True" in script)


def test_every_kernel_is_shown_to_be_right_and_the_last_to_be_fast() -> None:
    sound = [each for each in COMMANDS if "accumulate=True" not in each[0]]
    compared = {script for script, _, shown in sound if "matches the reference" in shown[0]}
    assert compared == {script for script, _, _ in sound}
    assert float(re.findall(r"([\d.]+)% of peak", "\n".join(sound[-1][2]))[0]) > 95


def test_the_page_ends_with_the_shipped_example() -> None:
    example = (ROOT / "workloads" / "kernels" / "tutorial_multiply.py").read_text()
    first, *_, last, tuned = (text for language, text in BLOCKS if language == "python")
    assert example.partition('"""\n\n')[2] == f"{first}\n\n{last}\n\n{tuned}"
