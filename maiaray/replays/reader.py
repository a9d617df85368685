"""Tells the formats apart."""

import os
import re
from pathlib import Path

from maiaray.errors import InputError
from maiaray.inputs.text import as_text, check_lines, read_unpacked
from maiaray.replays.chakra import read_chakra
from maiaray.replays.chakra_files import find_ranks
from maiaray.replays.completion import require_completion
from maiaray.replays.flow_table import read_flow_table
from maiaray.replays.htsim import BEGINNING, read_matrix
from maiaray.replays.workload import Workload

_MOST_TEXT_BYTES = 1 << 28
_MOST_LINES, _LONGEST_LINE = 10_000_000, 1_000_000


def read_workload(file: str | os.PathLike[str], emulates: bool = True) -> Workload:
    """A Chakra trace goes by its name, and the others by their content."""
    path = os.fspath(file)
    try:
        files = find_ranks(Path(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if files:
        workload = read_chakra(path, files, emulates)
    else:
        text = as_text(path, read_unpacked(path, _MOST_TEXT_BYTES))
        if re.match(r'\s*[{[]\s*["{]', text):
            raise InputError(f"{path}: is JSON. Give a Chakra trace in protobuf, as NAME.0.et.")
        check_lines(path, text, _MOST_LINES, _LONGEST_LINE)
        is_matrix = BEGINNING.match(text) or path.lower().removesuffix(".gz").endswith(".cm")
        workload = (read_matrix if is_matrix else read_flow_table)(path, text)
    if any(node.threshold for nodes in workload.nodes.values() for node in nodes):
        require_completion(workload)
    return workload
