"""What a log says of its prompts: lengths, text, token ids and blocks."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.inputs.numbers import read_numbers
from maiaray.inputs.table import Cells, Column, Table, flags, integers, matches, plain, without
from maiaray.serving.workload.logs.sessions import Family
from maiaray.serving.workload.requests import MOST_TOKENS, NONE, Integers, Prefixes

_ID = r"""['"]?-?[0-9]{1,20}(?:\.0+)?['"]?"""
_IDS = rf"\s*(?:{_ID}(?:(?:\s*[,;]\s*|\s+){_ID})*\s*)?"


class Prompts:
    """In the log's order."""

    def __init__(self, table: Table, block_tokens: int) -> None:
        stated, listed, written, hashed = map(table.get, ("input", "tokens", "prompt", "hash_ids"))
        self._tokens, self._blocks, self._block_tokens = None, _lists(hashed), block_tokens
        if pa.types.is_nested(listed.cells.type) or matches(listed.text, r"(?s)\[.*").any():
            self._tokens = _lists(listed)
        elif listed.text.null_count < len(listed.text):
            if stated and stated.rank == 0:
                raise stated.conflict(listed)
            stated = stated or listed
        self.lengths = lengths = read_numbers(stated, most=MOST_TOKENS)
        # Anthropic's `input_tokens` leaves out what was read from its cache or written to it.
        for part in ("cache_read", "cache_write") * plain(stated.name).endswith("inputtokens"):
            lengths += read_numbers(table.get(part), most=MOST_TOKENS).clip(0) * (lengths != NONE)
        if self._tokens is not None:
            sizes = integers(pc.list_value_length(self._tokens), NONE)
            differs = (sizes != NONE) & (lengths != NONE) & (sizes != lengths)
            stated.refuse(differs, f"contradicts the prompt's {sizes[differs.argmax()]} token ids.")
            np.maximum(lengths, sizes, out=lengths)
        # Its spaces count, and it may be any word. A nested column has no text.
        text = written.text if pa.types.is_nested(written.cells.type) else written.cells.cast("str")
        self._text = without(text, pc.equal(text, ""))
        is_blank = (lengths == NONE) & flags(self._text.is_null())
        (stated or listed or written).refuse(is_blank, "has no value.")
        if self._blocks is not None:
            hashed.refuse(lengths == NONE, "needs the input length beside it.")
            differs = integers(pc.list_value_length(self._blocks)) != -(-lengths // block_tokens)
            hashed.refuse(differs, f"must have an id for each {block_tokens} tokens of the input.")

    def add_history(self, mode: Column, family: Family, outputs: Integers) -> None:
        """AIPerf logs what a turn adds, unless its mode or its first block shows a whole prompt."""
        parent, lengths = family.parent, self.lengths
        adds = (parent != NONE) & (lengths != NONE) & ~matches(mode.text, "message_array.*")
        if self._blocks is not None:
            starts = pc.list_slice(self._blocks, 0, 1).to_pylist()
            adds &= [starts[row] != starts[above] for row, above in enumerate(parent)]
            self._blocks = without(self._blocks, pa.array(adds))
        for row in family.order[adds[family.order]]:
            lengths[row] += lengths[parent[row]] + outputs[parent[row]]

    def contents(self, order: Integers) -> Sequence[str | Sequence[int] | None] | None:
        if self._tokens is None and self._text.null_count == len(self._text):
            return None
        texts = self._text.take(order).to_pylist()
        tokens = texts if self._tokens is None else self._tokens.take(order).to_pylist()
        return [text if ids is None else ids for ids, text in zip(tokens, texts, strict=True)]

    def prefixes(self, order: Integers) -> Prefixes | None:
        if self._blocks is None:
            return None
        is_whole = np.array_equal(order, np.arange(len(self._blocks)))
        blocks = self._blocks if is_whole else self._blocks.take(order)
        return Prefixes(self._block_tokens, _offsets(blocks), integers(blocks.flatten()))


def _offsets(lists: Cells) -> Integers:
    return np.append(0, integers(pc.list_value_length(lists)).cumsum())


def _lists(column: Column) -> Cells | None:
    """Lists of 64-bit integers, or None if the whole column is blank."""
    cells = column.cells
    if cells.type == pa.list_(pa.int64()) and not cells.flatten().null_count:
        return cells if cells.null_count < len(cells) else None
    if re.fullmatch("[a-z_]*list<[^<]*", str(cells.type)):
        text = pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
        is_given = flags(cells.is_valid())
    else:
        text, is_given = column.text, flags(column.text.is_valid())
    is_list = matches(text, rf"\[{_IDS}\]|{_IDS}")
    column.refuse(is_given & ~is_list, "is not a list of whole numbers, such as `[1, 2]`.")
    if not is_given.any():
        return None
    spaced = pc.replace_substring(pc.replace_substring(text, ",", " "), ";", " ")
    inside = pc.utf8_trim(spaced, "[] \t\n\r\f")
    lists = pc.ascii_split_whitespace(without(inside, pc.equal(inside, "")))
    # Hashes often use all 64 bits, and only their equality matters.
    wide = pc.ascii_trim(lists.flatten(), "'\"").cast(pa.decimal128(38))
    ids = np.frombuffer(wide.buffers()[1], np.int64)[: 2 * len(wide) : 2]
    return pa.LargeListArray.from_arrays(_offsets(lists), ids, mask=pa.array(~is_given))
