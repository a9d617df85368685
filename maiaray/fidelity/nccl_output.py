"""Measurements as nccl-tests prints them. Each row's out-of-place time is taken."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maiaray.errors import InputError
from maiaray.fidelity.measurements import Exchange, Measurement
from maiaray.fidelity.tables import operation_named
from maiaray.systems.units import quote

_LAUNCHER = re.compile(r"^\s*(\[\d+,\d+\]<stdout>:|\d+: )")
"""What mpirun and srun put before each line."""
_HEADER = re.compile(r"#\s+size\s+count\s+type\s.*time\s+algbw")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s")
_THREADS = re.compile(r"#\s*nThread (\d{1,6}) nGpus (\d{1,6})")
_PROGRAM = re.compile(r"\b([a-z_]{1,40})_perf\b")
_NAMED = re.compile(r"all.?reduce|all.?gather|reduce.?scatter|all.?to.?all|broadcast|sendrecv")
_ROW = re.compile(r"\s*\d+\s+\d+\s+[a-z]\w*\s")
_S_PER_US = 1e-6


@dataclass
class _Test:
    """What is known of the run whose rows follow."""

    program: str | None = None
    ranks: set[str] = field(default_factory=set)
    local_chips: int = 0
    columns: list[str] = field(default_factory=list)


def is_nccl_output(lines: Sequence[str]) -> bool:
    return any("algbw" in line and _HEADER.search(line[:400]) for line in lines)


def read_nccl_output(path: str, lines: Sequence[str]) -> Iterator[Measurement]:
    test = _Test()
    for number, whole in enumerate(lines, 1):
        line = _LAUNCHER.sub("", whole[:400])
        program, threads = _PROGRAM.search(line), _THREADS.match(line)
        if "concluded" in line or " NCCL " in line:
            continue
        if test.columns and (program or threads):
            test = _Test()
        if program:
            test.program = program[1]
        if threads:
            test.local_chips = int(threads[1]) * int(threads[2])
        elif rank := _RANK.match(line):
            test.ranks.add(rank[1])
        elif _HEADER.match(line):
            test.columns = line.split()[1:]
        elif test.columns and _ROW.match(line) and (size_bytes := int(line.split()[0])):
            origin, cells = f"{path}, line {number}", line.split()
            if not (chips := len(test.ranks) or test.local_chips):
                raise InputError(f"{origin}: the lines that list the ranks are missing above it.")
            case = Exchange(_operation(origin, path, test), chips, size_bytes)
            yield Measurement(case, "collective", _time_s(origin, test, cells), path, number)


def _time_s(origin: str, test: _Test, cells: Sequence[str]) -> float:
    # Some releases leave the cell for the reduction empty.
    numbers = [each for each in cells[3:] if not each.isalpha()][("root" in test.columns) :]
    try:
        time_us = float(numbers[0]) if len(numbers) > 2 else math.nan
    except ValueError:
        time_us = math.nan
    if not 0 < time_us < math.inf:
        raise InputError(f"{origin}: has no time, or is cut short.")
    return float(f"{time_us * _S_PER_US:.9e}")


def _operation(origin: str, path: str, test: _Test) -> str:
    """Older releases do not print it, so the file's name may have to."""
    named = _NAMED.search(Path(path).name.lower())
    name = test.program or (named and named[0])
    if not name:
        raise InputError(
            f"{origin}: nothing says which collective this is. Put it in the file's name, as in "
            "all_reduce.txt, or put a line such as `# all_reduce_perf` at the top."
        )
    if (operation := operation_named(name)) is None:
        raise InputError(f"{origin}: there is no collective {quote(name)} to compare with.")
    return operation
