"""What a log says of its prompts: lengths, text, token ids and blocks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.inputs.numbers import read_numbers
from maiaray.inputs.table import Cells, Column, Table, flags, integers, matches, without
from maiaray.serving.logs.sessions import Family
from maiaray.serving.requests import MOST_TOKENS, NONE, Integers, Prefixes

_ID = r"""['"]?-?[0-9]{1,20}(?:\.0+)?['"]?"""
_IDS = rf"\s*(?:{_ID}(?:(?:\s*[,;]\s*|\s+){_ID})*\s*)?"
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
_NOT_A_LIST = "is not a list of whole numbers, such as `[1, 2]`."


@dataclass(frozen=True)
class Prompts:
    """In the log's order."""

    lengths: Integers
    text: Cells | None
    tokens: Cells | None
    blocks: Cells | None

    def contents(self, order: Integers) -> Sequence[str | Sequence[int] | None] | None:
        given = [c.take(order).to_pylist() for c in (self.tokens, self.text) if c is not None]
        if len(given) == 2:
            return [text if ids is None else ids for ids, text in zip(*given, strict=True)]
        return given[0] if given else None

    def prefixes(self, order: Integers, block_tokens: int) -> Prefixes | None:
        if self.blocks is None:
            return None
        is_whole = np.array_equal(order, np.arange(len(self.blocks)))
        blocks = self.blocks if is_whole else self.blocks.take(order)
        offsets = np.concatenate(([0], integers(pc.list_value_length(blocks)).cumsum()))
        return Prefixes(block_tokens, offsets, integers(blocks.flatten()))

    def with_history(self, mode: Column | None, family: Family, outputs: Integers) -> "Prompts":
        """AIPerf logs what a turn adds, unless its mode or its first block shows a whole prompt."""
        adds = (family.parent != NONE) & (self.lengths != NONE)
        if mode:
            adds &= ~matches(mode.text(), "message_array.*")
        if (blocks := self.blocks) is not None:
            firsts = [ids and ids[0] for ids in pc.list_slice(blocks, 0, 1).to_pylist()]
            adds &= [
                not ids or ids != firsts[up] for ids, up in zip(firsts, family.parent, strict=True)
            ]
            blocks = without(blocks, pa.array(adds))
        lengths = self.lengths.copy()
        for row in family.order[adds[family.order]]:
            lengths[row] += lengths[family.parent[row]] + outputs[family.parent[row]]
        return replace(self, lengths=lengths, blocks=blocks)


def read_prompts(table: Table, block_tokens: int) -> Prompts:
    stated, listed, written, hashed = map(table.get, ("input", "tokens", "prompt", "blocks"))
    needed, count = stated or listed or table["prompt"], len(table.lines)
    if listed and listed.cells.null_count < count and not _holds_lists(listed):
        is_rival = stated and stated.match and stated.match.rank == 0
        if stated and is_rival and listed.text().null_count < count:
            raise table.conflict(stated, listed)
        stated, listed = stated or listed, None
    lengths = read_numbers(stated, most=MOST_TOKENS) if stated else np.full(count, NONE)
    tokens = _lists(listed) if listed else None
    if listed and tokens is not None:
        is_negative = integers(tokens.flatten()) < 0
        if is_negative.any():
            record = pc.list_parent_indices(tokens)[int(is_negative.argmax())].as_py()
            raise listed.error(record, "has a negative token id.")
        sizes = integers(pc.list_value_length(tokens), NONE)
        differs = (sizes != NONE) & (lengths != NONE) & (sizes != lengths)
        if stated and differs.any():
            record = int(differs.argmax())
            raise stated.error(record, f"contradicts the prompt's {sizes[record]:,} token ids.")
        lengths = np.maximum(lengths, sizes)
    text = _text(written) if written else None
    is_blank = lengths == NONE
    needed.refuse(is_blank if text is None else is_blank & flags(text.is_null()), "has no value.")
    return Prompts(lengths, text, tokens, hashed and _blocks(hashed, lengths, block_tokens))


def _text(column: Column) -> Cells | None:
    if pa.types.is_nested(column.cells.type):
        column.refuse(flags(column.cells.is_valid()), "is not text.")
        return None
    text = column.cells.cast(pa.string())
    text = without(text, pc.equal(text, ""))
    return text if text.null_count < len(text) else None


def _blocks(column: Column, lengths: Integers, block_tokens: int) -> Cells | None:
    if (blocks := _lists(column)) is None:
        return None
    column.refuse(lengths == NONE, "needs the input length beside it.")
    sizes = integers(pc.list_value_length(blocks))
    needed = -(-lengths // block_tokens)
    if (sizes != needed).any():
        record = int((sizes != needed).argmax())
        need = f"{lengths[record]:,} tokens need {needed[record]:,}"
        raise column.error(record, f"must have an id for each block of {block_tokens}: {need}.")
    return blocks


def _holds_lists(column: Column) -> bool:
    return pa.types.is_nested(column.cells.type) or bool(matches(column.text(), r"(?s)\[.*").any())


def _lists(column: Column) -> Cells | None:
    """Lists of 64-bit integers, or None if the whole column is blank."""
    lists = column.cells if any(test(column.cells.type) for test in _LISTS) else _split(column)
    if lists.null_count == len(lists):
        return None
    ids = lists.flatten()
    if ids.type == pa.int64() and not ids.null_count:
        return lists
    numbers = _as_int64(ids)
    if numbers is None:
        row = bisect_left(
            range(len(lists)), True, key=lambda n: _as_int64(lists[: n + 1].flatten()) is None
        )
        raise column.error(row, "is not a list of whole numbers of 64 bits.")
    offsets = np.concatenate(([0], integers(pc.list_value_length(lists)).cumsum()))
    return pa.LargeListArray.from_arrays(offsets, numbers, mask=lists.is_null())


def _split(column: Column) -> Cells:
    text = column.text()
    column.refuse(flags(text.is_valid()) & ~matches(text, rf"\[{_IDS}\]|{_IDS}"), _NOT_A_LIST)
    text = pc.replace_substring_regex(text, r"""['"]|\.0+""", "")
    spaced = pc.replace_substring(pc.replace_substring(text, ",", " "), ";", " ")
    inside = pc.utf8_trim(spaced, "[] \t\n\r\f")
    lists = pc.ascii_split_whitespace(inside)
    return pc.if_else(pc.equal(inside, ""), pa.scalar([], lists.type), lists)


def _as_int64(ids: Cells) -> Cells | None:
    if not ids.null_count:
        # Hashes often use all 64 bits, and only their equality matters.
        for kind in (pa.int64(), pa.uint64()):
            try:
                return ids.cast(kind).view(pa.int64())
            except pa.ArrowException:
                continue
    return None
