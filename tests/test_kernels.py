"""The shipped kernels against NumPy, on awkward shapes and awkward chips."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import maiaray
from maiaray.kernels.attention import HeadGroups, decode_attention, prefill_attention
from maiaray.kernels.multiply import multiply
from maiaray.kernels.pointwise import rms_norm, rotate, swiglu
from maiaray.kernels.rows import map_rows
from maiaray.kernels.vocabulary import best_of_logits, choose_token, embed
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel, bf16, fp32, int32

TINY = {"tile.sram_capacity": "24KiB", "cluster.sram_capacity": "256KiB"}
CHIPS: dict[str, dict[str, Any]] = {
    "maia200": {},
    "tiny SRAM": TINY,
    "tiny cluster SRAM": {"cluster.sram_capacity": "256KiB", "chip.clusters": 2},
    "3 of 7": TINY | {"chip.clusters": 3, "chip.tiles_per_cluster": 7},
    "1 of 1": TINY | {"chip.clusters": 1, "chip.tiles_per_cluster": 1},
    "one DMA engine": TINY
    | {"chip.clusters": 2, "chip.tiles_per_cluster": 2}
    | {"tile.dma_engines": 1, "cluster.dma_engines": 1, "control.queue_depth": 2},
}


@cache
def system_of(chip: str) -> maiaray.System:
    return maiaray.load_system("maia200", CHIPS[chip])


@pytest.fixture(params=CHIPS)
def space(request: pytest.FixtureRequest) -> Workspace:
    return Workspace(Kernel(system_of(request.param)))


@pytest.fixture
def normal() -> Callable[..., np.ndarray]:
    """Draws values that BF16 holds exactly."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape).astype(ml_dtypes.bfloat16).astype(np.float64)


def outputs(space: Workspace, **arguments: int) -> dict[str, np.ndarray]:
    return maiaray.run(space.kernel, arguments, detail="summary").outputs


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


@pytest.mark.parametrize(("rows", "width", "terms"), [(1, 1, 1), (43, 129, 2), (257, 31, 3)])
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
    ("rows", "head_dim", "advancing", "biased"),
    [(1, 2, False, False), (67, 14, True, True), (131, 6, True, False), (5, 16, False, True)],
)
def test_rotate(
    space: Workspace, normal: Any, rows: int, head_dim: int, advancing: bool, biased: bool
) -> None:
    kernel, half = space.kernel, head_dim // 2
    heads = {"q": 3, "k": 1, "v": 1}
    given = {name: normal(rows, count, head_dim) for name, count in heads.items()}
    biases = {name: normal(count, head_dim) * biased for name, count in heads.items()}
    frequencies = 100.0 ** -(np.arange(half) / half)
    rotate(
        space,
        [kernel.input(f"{name} in", given[name], bf16) for name in heads],
        [kernel.input(f"{name} bias", biases[name], bf16) for name in heads if biased],
        kernel.input("frequencies", frequencies, fp32),
        kernel.parameter("position", 0, 50),
        advancing,
        [kernel.output(name, given[name].shape, fp32) for name in heads],
    )
    got = outputs(space, position=11)
    positions = 11 + np.arange(rows) * advancing
    for name in "qk":
        plain = given[name] + biases[name]
        pairs = plain[..., :half] + 1j * plain[..., half:]
        turned = pairs * np.exp(1j * positions[:, None, None] * frequencies)
        assert_allclose(got[name], np.concatenate([turned.real, turned.imag], -1), atol=2e-4)
    assert_allclose(got["v"], given["v"] + biases["v"], atol=1e-6)


ONE_HEAD = [HeadGroups(0, 0, 1, 1)]
EVEN = [HeadGroups(0, 0, 2, 3)]
UNEVEN = [HeadGroups(0, 0, 1, 2), HeadGroups(2, 1, 2, 3), HeadGroups(8, 3, 1, 1)]
ATTENTION_TOLERANCE = 0.01
"""The softmax's weights are rounded to BF16."""


def kv_head_of_each_query(groups: Sequence[HeadGroups]) -> list[int]:
    return [g.first_kv + head for g in groups for head in range(g.kv_heads) for _ in range(g.size)]


def causal_attention(
    groups: Sequence[HeadGroups], queries: np.ndarray, cache: np.ndarray, first_position: int
) -> np.ndarray:
    keys, values = cache[:, :, kv_head_of_each_query(groups)]
    scores = np.einsum("bthd,bhpd->bhtp", queries, keys) / np.sqrt(queries.shape[-1])
    seen = np.arange(keys.shape[2]) <= first_position + np.arange(queries.shape[1])[:, None]
    weights = np.exp(scores) * seen
    return np.einsum("bhtp,bhpd->bthd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize(
    ("groups", "batch", "tokens", "head_dim", "starts"),
    [(ONE_HEAD, 1, 1, 1, [0]), (EVEN, 1, 131, 16, [0, 67]), (UNEVEN, 2, 11, 7, [0, 257])],
)
def test_prefill_attention(
    space: Workspace,
    normal: Any,
    groups: list[HeadGroups],
    batch: int,
    tokens: int,
    head_dim: int,
    starts: list[int],
) -> None:
    kernel, served = space.kernel, kv_head_of_each_query(groups)
    queries = normal(batch, tokens, len(served), head_dim) * 2
    cached = normal(2, batch, served[-1] + 1, starts[-1] + tokens + 3, head_dim)
    kv, out = kernel.input("kv", cached, bf16), kernel.output("out", queries.shape, fp32)
    first = kernel.parameter("first", 0, starts[-1])
    prefill_attention(space, groups, kernel.input("q", queries, bf16), kv[0], kv[1], first, out)
    for start in starts:
        expected = causal_attention(groups, queries, cached, start)
        assert_allclose(outputs(space, first=start)["out"], expected, atol=ATTENTION_TOLERANCE)


@pytest.mark.parametrize(
    ("groups", "batch", "head_dim", "contexts"),
    [
        (ONE_HEAD, 1, 1, [1]),
        (ONE_HEAD, 1, 8, [1, 129, 1280, 1281, 5147]),
        (EVEN, 1, 16, [2, 1409]),
        (UNEVEN, 3, 7, [33, 257]),
    ],
)
def test_decode_attention(
    space: Workspace,
    normal: Any,
    groups: list[HeadGroups],
    batch: int,
    head_dim: int,
    contexts: list[int],
) -> None:
    kernel, served = space.kernel, kv_head_of_each_query(groups)
    queries = normal(batch, len(served), head_dim) * 2
    cached = normal(2, batch, served[-1] + 1, contexts[-1] + 3, head_dim)
    # One key among thousands would vanish in the tolerance, so those at the edges stand out.
    for context in contexts:
        cached[0, :, :, context - 1 : context + 1] = queries[:, :1, None] / 2
    kv, out = kernel.input("kv", cached, bf16), kernel.output("out", queries.shape, fp32)
    length = kernel.parameter("context", 1, contexts[-1])
    decode_attention(space, groups, kernel.input("q", queries, bf16), kv[0], kv[1], length, out)
    for context in contexts:
        expected = causal_attention(groups, queries[:, None], cached, context - 1)[:, 0]
        assert_allclose(outputs(space, context=context)["out"], expected, atol=ATTENTION_TOLERANCE)


@pytest.mark.parametrize(("count", "width"), [(1, 1), (5, 33), (331, 257)])
def test_embed_gives_zeros_for_the_tokens_of_other_chips(
    space: Workspace, normal: Any, count: int, width: int
) -> None:
    kernel, table = space.kernel, normal(29, width)
    tokens = (np.arange(count) * 7 + 10) % 50
    out = kernel.output("out", (count, width), bf16)
    embed(space, kernel.input("table", table, bf16), 10, kernel.input("ids", tokens, int32), out)
    assert_array_equal(outputs(space)["out"], np.pad(table, [(10, 11), (0, 0)])[tokens])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (43, 97), (3, 10007)])
def test_best_of_logits_takes_the_first_among_equals(
    space: Workspace, rows: int, columns: int
) -> None:
    logits = np.random.default_rng(0).integers(-2000, -1000, (rows, columns))
    logits[0, -1] = -5
    logits[1:, [columns // 3, -1]] = -7
    best = space.kernel.output("best", (rows, 2), fp32)
    best_of_logits(space, space.kernel.input("logits", logits, fp32), 150_000, best)
    expected = np.stack([logits.max(1), logits.argmax(1) + 150_000], 1)
    assert_array_equal(outputs(space)["best"], expected)


def test_choose_token_takes_the_lowest_among_equals(space: Workspace) -> None:
    pairs = [[(1, 5), (3, 9), (2, 1)], [(-4, 70), (-9, 2), (-4, 30)]]
    tokens = space.kernel.output("tokens", 2, int32)
    choose_token(space, space.kernel.input("pairs", pairs, fp32), tokens)
    assert outputs(space)["tokens"].tolist() == [9, 30]


def too_large(what: str, space: Workspace) -> None:
    def zeros(*shape: int) -> Any:
        return space.kernel.device.buffer(shape, bf16)

    group = [HeadGroups(0, 0, 1, 64)]
    match what:
        case "one block of a multiply":
            multiply(space, zeros(64, 64), zeros(64, 64), zeros(64, 64))
        case "one row of buffer":
            map_rows(space, lambda x: x, [zeros(2, 4096)], [zeros(2, 4096)])
        case "one row of the embedding":
            embed(space, zeros(2, 4096), 0, space.kernel.device.buffer(1, int32), zeros(1, 4096))
        case "one group of queries (decode)":
            cache = zeros(1, 1, 9, 8)
            decode_attention(space, group, zeros(1, 64, 8), cache, cache, 9, zeros(1, 64, 8))
        case "one group of queries (prefill)":
            cache = zeros(1, 1, 9, 8)
            prefill_attention(space, group, zeros(1, 2, 64, 8), cache, cache, 0, zeros(1, 2, 64, 8))


@pytest.mark.parametrize(
    "what",
    [
        "one block of a multiply",
        "one row of buffer",
        "one row of the embedding",
        "one group of queries (decode)",
        "one group of queries (prefill)",
    ],
)
def test_too_little_sram_names_the_settings_to_raise(what: str) -> None:
    cramped = {"tile.sram_capacity": "4KiB", "cluster.sram_capacity": "32KiB"}
    message = f"cannot hold {what.partition(' (')[0]}.* Raise tile.sram_capacity or cluster"
    with pytest.raises(maiaray.ProgramError, match=message):
        too_large(what, Workspace(Kernel(maiaray.load_system("maia200", cramped))))
