"""The shipped kernels against NumPy, on awkward shapes and awkward chips."""

from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import maiaray
from maiaray.kernels.attention import Attention, HeadGroups
from maiaray.kernels.caches import Contiguous
from maiaray.kernels.decode_attention import Decodes, decode_attention
from maiaray.kernels.multiply import multiply
from maiaray.kernels.pointwise import rms_norm, swiglu
from maiaray.kernels.prefill_attention import prefill_attention
from maiaray.kernels.routing import Router, Routes, route
from maiaray.kernels.rows import map_rows
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.vocabulary import SamplingRow, best_of_logits, choose_token, copy_rows
from maiaray.kernels.workspace import Picked, Workspace
from maiaray.lang import Kernel, bf16, fp32, int32
from tests.helpers.awkward_chips import outputs, system_of


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (1, 257, 1283), (33, 9, 33), (131, 67, 193), (1283, 7, 1), (2, 1031, 3), (0, 3, 5)],
)
def test_multiply(space: Workspace, rows: int, depth: int, columns: int) -> None:
    # Small whole numbers add up exactly in any order.
    rng, kernel = np.random.default_rng(0), space.kernel
    left, right = rng.integers(-4, 5, (rows, depth)), rng.integers(-4, 5, (columns, depth))
    out = kernel.output("out", (rows, columns), fp32)
    multiply(space, kernel.input("left", left, bf16), kernel.input("right", right, bf16), out)
    assert_array_equal(outputs(space)["out"], left @ right.T)


def test_multiplies_chain_through_slices_with_a_run_time_height(space: Workspace) -> None:
    rng, kernel = np.random.default_rng(0), space.kernel
    x, first, second = (rng.integers(-2, 3, shape) for shape in [(70, 19), (37, 19), (41, 37)])
    rows = kernel.parameter("rows", 0, 70)
    hidden = kernel.device.buffer((70, 50), bf16)[:rows, 3:40]
    out = kernel.output("out", (70, 41), fp32)
    multiply(space, kernel.input("x", x, bf16)[:rows], kernel.input("first", first, bf16), hidden)
    multiply(space, hidden, kernel.input("second", second, bf16), out[:rows])
    for height in (0, 1, 33, 70):
        expected = x @ first.T @ second.T * (np.arange(70) < height)[:, None]
        assert_array_equal(outputs(space, rows=height)["out"], expected)


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 8), (5, 9), (4, 5)],
        [(4, 8), (5, 8), (5, 4)],
        [(4, 0), (5, 0), (4, 5)],
        [(4, 8), (5, 8), (4, 5, 1)],
    ],
)
def test_multiply_refuses_shapes_that_do_not_match(shapes: list[tuple[int, ...]]) -> None:
    space = Workspace(Kernel(system_of("maia200")))
    with pytest.raises(maiaray.ProgramError, match="Cannot multiply"):
        multiply(space, *(space.kernel.device.buffer(shape, bf16) for shape in shapes))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (41, 97), (2053, 3), (331, 131)])
def test_map_rows_with_shared_tensors_and_row_numbers(
    space: Workspace, normal: Any, rows: int, columns: int
) -> None:
    kernel = space.kernel
    a, b, shared = normal(rows, columns), normal(rows, 1), normal(columns)
    map_rows(
        space,
        lambda row, x, y, z: (x * y + z, x.max() + row),
        [kernel.input("a", a, bf16), kernel.input("b", b, fp32)],
        [kernel.output("wide", (rows, columns), fp32), kernel.output("narrow", (rows, 1), fp32)],
        [kernel.input("shared", shared, bf16)],
        numbered=True,
    )
    got = outputs(space)
    assert_allclose(got["wide"], a * b + shared, rtol=1e-6)
    assert_allclose(got["narrow"][:, 0], a.max(1) + np.arange(rows), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "width", "terms"), [(1, 1, 1), (43, 129, 2), (257, 31, 3), (5, 1031, 2)]
)
def test_rms_norm(space: Workspace, normal: Any, rows: int, width: int, terms: int) -> None:
    kernel = space.kernel
    addends, gain = normal(terms, rows, width), normal(width)
    stacked = kernel.input("terms", addends, bf16)
    rms_norm(
        space,
        [stacked[term] for term in range(terms)],
        kernel.input("gain", gain, bf16),
        0.25,
        kernel.output("total", (rows, width), fp32),
        kernel.output("normed", (rows, width), fp32),
    )
    got, total = outputs(space), addends.sum(0)
    assert_allclose(got["total"], total, atol=1e-6)
    expected = total / np.sqrt((total**2).mean(1, keepdims=True) + 0.25) * gain
    assert_allclose(got["normed"], expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 4099), (83, 127)])
def test_swiglu(space: Workspace, normal: Any, rows: int, width: int) -> None:
    values = normal(rows, 2 * width)
    both = space.kernel.input("both", values, bf16)
    swiglu(space, both[:, :width], both[:, width:], space.kernel.output("out", (rows, width), fp32))
    gate, up = values[:, :width], values[:, width:]
    expected = gate * (1 + np.tanh(gate / 2)) / 2 * up
    assert_allclose(outputs(space)["out"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "experts", "chosen"), [(1, 3, 3), (9, 7, 2), (301, 5, 2), (1103, 3, 1)]
)
def test_route_sorts_the_choices_by_expert(
    space: Workspace, rows: int, experts: int, chosen: int
) -> None:
    kernel, scores = space.kernel, np.random.default_rng(0).normal(size=(rows, experts))
    shapes = [(rows, chosen)] * 4 + [experts, experts + 1]
    routes = [
        kernel.output(name, shape, fp32 if name == "gates" else int32)
        for name, shape in zip(Routes._fields, shapes, strict=True)
    ]
    route(space, Router(chosen), kernel.input("scores", scores, fp32), None, Routes(*routes))
    got, choices = outputs(space), np.argsort(-scores)[:, :chosen]
    gates = np.exp(np.take_along_axis(scores, choices, 1))
    assert_array_equal(got["choices"], choices)
    assert_allclose(got["gates"], gates / gates.sum(1, keepdims=True), rtol=1e-5)
    assert_array_equal(np.argsort(got["slots"].ravel()), np.argsort(choices.ravel(), kind="stable"))
    assert_array_equal(got["tokens"], np.indices(choices.shape)[0])
    assert_array_equal(got["starts"], np.searchsorted(np.sort(choices.ravel()), range(experts + 1)))
    assert_array_equal(got["counts"], np.diff(got["starts"]))


@pytest.mark.parametrize(("count", "width"), [(1, 1), (5, 33), (331, 257)])
def test_copy_rows_gives_zeros_for_the_tokens_of_other_chips(
    space: Workspace, normal: Any, count: int, width: int
) -> None:
    kernel, table = space.kernel, normal(29, width)
    tokens = (np.arange(count) * 7 + 10) % 50
    out = kernel.output("out", (count, width), bf16)
    copy_rows(
        space,
        Picked(kernel.input("table", table, bf16), kernel.input("ids", tokens, int32), 10),
        out,
    )
    assert_array_equal(outputs(space)["out"], np.pad(table, [(10, 11), (0, 0)])[tokens])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (43, 97), (3, 10007)])
def test_best_of_logits_takes_the_first_among_equals(
    space: Workspace, rows: int, columns: int
) -> None:
    logits = np.random.default_rng(0).integers(-2000, -1000, (rows, columns))
    logits[0, -1] = -5
    logits[1:, [columns // 3, -1]] = -7
    count = min(columns, 3)
    best = space.kernel.output("best", (rows, count, 2), fp32)
    best_of_logits(space, space.kernel.input("logits", logits, fp32), 150_000, best)
    tokens = np.argsort(-logits, kind="stable")[:, :count]
    expected = np.stack([np.take_along_axis(logits, tokens, 1), tokens + 150_000], -1)
    assert_array_equal(outputs(space)["best"], expected)


def test_more_candidates_than_a_tile_holds_are_merged_in_rounds() -> None:
    space, count, lists = Workspace(Kernel(system_of("1 of 1"))), 60, 5
    kernel, logits = space.kernel, np.random.default_rng(0).integers(-900, 0, (2, lists * 2203))
    given, best = (
        kernel.input("logits", logits, fp32),
        kernel.output("best", (lists, 2, count, 2), fp32),
    )
    for part in range(lists):
        best_of_logits(space, given[:, part * 2203 :][:, :2203], part * 2203, best[part])
    # At this temperature the candidates are equally likely, so a draw picks a known place.
    rows = [SamplingRow(1e9, count, 1, 7.5 / count), SamplingRow(1e9, count, 1, 58.5 / count)]
    tokens = kernel.output("tokens", 2, int32)
    choose_token(space, best.permute(1, 0, 2, 3), kernel.input("sampling", rows, fp32), tokens)
    got, ranked = outputs(space), np.argsort(-logits, kind="stable")
    assert_array_equal(
        got["best"][0, ..., 1], np.argsort(-logits[:, :2203], kind="stable")[:, :count]
    )
    assert got["tokens"].tolist() == [ranked[0, 7], ranked[1, 58]]


def test_choose_token_takes_the_first_among_equals(space: Workspace) -> None:
    pairs = space.kernel.input(
        "pairs", [[(1, 1), (3, 5), (2, 9)], [(-4, 2), (-9, 30), (-4, 70)]], fp32
    )
    tokens = space.kernel.output("tokens", 2, int32)
    choose_token(space, pairs[:, :, None], None, tokens)
    assert outputs(space)["tokens"].tolist() == [5, 2]


def too_large(what: str, space: Workspace) -> None:
    def zeros(*shape: int) -> Any:
        return space.kernel.device.buffer(shape, bf16)

    cache, head = Contiguous(zeros(1, 9, 512), zeros(1, 9, 512)), (1, 512)
    attention = Attention([HeadGroups(0, 0, 1, 1)], cache.entry(), Scoring(1))
    match what:
        case "one block of a multiply":
            multiply(space, zeros(64, 64), zeros(64, 64), zeros(64, 64))
        case "one row of buffer":
            map_rows(space, lambda x: x, [zeros(2, 4096)], [zeros(2, 4096)])
        case "one row of buffer (picked)":
            rows = Picked(zeros(2, 4096), space.kernel.device.buffer(1, int32))
            copy_rows(space, rows, zeros(1, 4096))
        case "one query (decode)":
            decodes = Decodes(1, lambda _: (slice(0, 1), cache, 9), 9)
            decode_attention(space, attention, zeros(1, *head), decodes, [zeros(1, *head)])
        case "one query (prefill)":
            prefill_attention(space, attention, zeros(2, *head), cache, 9, [zeros(2, *head)])


@pytest.mark.parametrize(
    "what",
    [
        "one block of a multiply",
        "one row of buffer",
        "one row of buffer (picked)",
        "one query (decode)",
        "one query (prefill)",
    ],
)
def test_too_little_sram_names_the_settings_to_raise(what: str) -> None:
    cramped = {"tile.sram_capacity": "16B", "cluster.sram_capacity": "32KiB"}
    message = f"cannot hold {what.partition(' (')[0]}.* Raise tile.sram_capacity or cluster"
    with pytest.raises(maiaray.ProgramError, match=message):
        too_large(what, Workspace(Kernel(maiaray.load_system("maia200", cramped))))
