"""Measurements as NVIDIA's nccl-tests prints them. Each row's out-of-place time is taken."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from maiaray.errors import InputError, quote
from maiaray.studies.measurements.cases import CollectiveCase, Measurement
from maiaray.studies.measurements.csv_files import operation_named

_LAUNCHER = re.compile(r"\[[^][\s]{1,80},\d+\]<std(?:out|err)>:|^\s*(?:\d+:|\[\d+\]) ")
"""What mpirun, srun and mpiexec put before each line."""
_LOG = re.compile(r":\d+:\d+ (?:\[\d+\] )?(?:\S+ )?NCCL ")
"""What follows the host's name in a line of NCCL_DEBUG."""
_HEADER = re.compile(r"#\s+size\s+count\s+type\s.*time\s+algbw")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?(?:on\s+(\S+))?")
_THREADS = re.compile(r"#\s*nThread (\d{1,6}) nGpus (\d{1,6})")
_PROGRAM = re.compile(r"\b([a-z_]{1,40})_perf(?:_mpi)?\b")
_NAMED = re.compile(r"all.?reduce|all.?gather|reduce.?scatter|all.?to.?allv?|broadcast|sendrecv")
_ROW = re.compile(r"\d+\s+\d+\s+[a-z]\w*(\s|$)")
_FAILED = "the test failed: its collective gave wrong values."
_UNUSABLE = {
    r"#\s+size\s.*\scputime\s": "`cputime` is the CPU's time to start a collective. Omit `-C 1`.",
    r"#\s*nThread .* agg iters: (?!1\b)\d": "these are shares of a group's time. Omit `-m`.",
    r"#\s*Blocking Enabled(?!.*outer)": "these times include the host's waits. Omit `-z`.",
    r"#\s*Out of bounds values.*FAILED": _FAILED,
}
_S_PER_US = 1e-6


@dataclass
class _Test:
    """What is known of the run whose rows follow."""

    program: str | None = None
    ranks: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each one's group and host."""
    local_chips: int = 0
    columns: list[str] = field(default_factory=list)

    @cached_property
    def layouts(self) -> set[tuple[int, ...]]:
        """How many chips a group has in each host. NCCL_TESTS_SPLIT makes several groups."""
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for group, host in self.ranks.values():
            groups[group][host] += 1
        return {tuple(sorted(each.values(), reverse=True)) for each in groups.values()}


def is_nccl_output(lines: Sequence[str]) -> bool:
    return any("algbw" in line and _HEADER.search(line[:400]) for line in lines)


def read_nccl_output(path: str, lines: Sequence[str]) -> Iterator[Measurement]:
    for number, test, cells in _rows(path, lines):
        if not (size_bytes := int(cells[0])):
            continue
        try:
            operation, hosts = _operation(path, test), _hosts(test)
            time_us, algbw, busbw = _figures(test, cells)
            _check_bandwidths(operation, sum(hosts), algbw, busbw)
        except ValueError as cause:
            raise InputError(f"{path}, line {number}: {cause}") from None
        case = CollectiveCase(operation, sum(hosts), size_bytes, hosts * (len(hosts) > 1))
        yield Measurement(case, "collective", float(f"{time_us * _S_PER_US:.9e}"), path, number)


def _rows(path: str, lines: Sequence[str]) -> list[tuple[int, _Test, list[str]]]:
    """A row is printed in pieces, so NCCL's log may come between them."""
    test, rows, host, is_split = _Test(), list[tuple[int, _Test, list[str]]](), "", False
    for number, whole in enumerate(lines, 1):
        line = _LAUNCHER.sub("", whole[:400])
        log = _LOG.search(line)
        line = (_before_host(line[: log.start()], host) if log else line).strip()
        if _ROW.match(line) and test.columns:
            rows.append((number, test, line.split()))
            is_split = bool(log) or len(rows[-1][2]) < len(test.columns) - 1
        elif is_split and re.match(r"\d[\d.e+]*\s+\d", line):
            rows[-1][2].extend(line.split())
        elif line and "concluded" not in line and " NCCL " not in line:
            for pattern, cause in _UNUSABLE.items():
                if re.match(pattern, line):
                    raise InputError(f"{path}, line {number}: {cause}")
            program, threads = _PROGRAM.search(line), _THREADS.match(line)
            if rank := _RANK.match(line):
                test.ranks[rank[1]] = rank[2], rank[3]
                host = rank[3] if rank[1] == "0" and rank[3] else host
            elif _HEADER.match(line):
                test.columns, is_split = line.split()[1:], False
            elif program or threads:
                test = _Test() if test.columns else test
                test.program = program[1] if program else test.program
                if threads:
                    test.ranks, test.local_chips = {}, int(threads[1]) * int(threads[2])
    return rows


def _before_host(text: str, host: str) -> str:
    """Nothing parts a cell from the name of the host that prints, which may begin with a digit."""
    known = bool(host) and text.endswith(host)
    text = text.removesuffix(host) if known else re.sub(r"[A-Za-z][\w.-]*$", "", text)
    return re.sub(r"\[[^][]*\] *$", "", text)


def _figures(test: _Test, cells: Sequence[str]) -> list[float]:
    """The time, algbw and busbw."""
    # Some releases leave the cell for the reduction empty.
    names = [each for each in test.columns[3:] if each != "redop"]
    own = list(zip(names, (each for each in cells[3:] if not each.isalpha()), strict=False))
    if any(name == "#wrong" and re.match("[1-9]", cell) for name, cell in own):
        raise ValueError(_FAILED)
    first = dict(reversed(own))
    try:
        figures = [float(first[name]) for name in ("time", "algbw", "busbw")]
    except (KeyError, ValueError):
        figures = [math.nan]
    if not 0 < figures[0] < math.inf:
        raise ValueError("has no time, or is cut short.")
    return figures


def _hosts(test: _Test) -> tuple[int, ...]:
    if len(test.layouts) > 1:
        raise ValueError("its time is a mean over groups that differ in their sizes or hosts.")
    if not (test.layouts or test.local_chips):
        raise ValueError("the lines that list the ranks are missing above it.")
    return next(iter(test.layouts), (test.local_chips,))


def _check_bandwidths(operation: str, chips: int, algbw: float, busbw: float) -> None:
    """Their ratio follows from the collective and its chips, so it tells if either was misread."""
    share = (chips - 1) / chips
    # Older releases count the share in the algbw of an all-gather or a reduce-scatter.
    known = {"all-gather": [share, 1], "reduce-scatter": [share, 1], "all-to-all": [share]}
    ratios = [2 * share] if operation == "all-reduce" else known.get(operation, [1])
    if not any(math.isclose(busbw, each * algbw, rel_tol=0.002, abs_tol=0.02) for each in ratios):
        raise ValueError(
            f"its busbw is not that of {operation} on {chips} chips. Is that the collective, and "
            "are all ranks listed above?"
        )


def _operation(path: str, test: _Test) -> str:
    """Older releases do not print it, so the file's name may have to."""
    names = {test.program} if test.program else set(_NAMED.findall(Path(path).name.lower()))
    if len(names) != 1:
        raise ValueError(
            "nothing says which collective this is. Put it in the file's name, as in "
            "all_reduce.txt, or put a line such as `# all_reduce_perf` above each test."
        )
    if (operation := operation_named(name := names.pop())) is None:
        raise ValueError(f"there is no collective {quote(name)} to compare with.")
    return operation
