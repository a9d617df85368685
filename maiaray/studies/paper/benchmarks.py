"""The Maia 200 paper's benchmarks, as runs of the emulator."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from maiaray.api.collective import collective
from maiaray.api.estimate import estimate
from maiaray.api.gemm import gemm
from maiaray.api.run import run
from maiaray.api.session.session import quietly
from maiaray.api.system import peak_flops_per_s
from maiaray.errors import InputError, ProgramError
from maiaray.kernels.attention import Attention, HeadGroups
from maiaray.kernels.caches import Paged
from maiaray.kernels.prefill_attention import prefill_attention
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel, bf16, format_named, fp8, high, int32
from maiaray.studies.measurements.residuals import Residual
from maiaray.studies.paper.published import Published
from maiaray.systems import System

SLOW = ("bf16 peak", "bf16 large", "qwen", "first token", "later token")

_MIB = 2**20
_LARGE = (32768, 32768, 32768)
_ABOVE_58_TFLOP = (_LARGE, (65536, 65536, 7168))
_HALF_BANDWIDTH_BYTES, _MEMORY_BOUND_BYTES = 113.5 * _MIB, 128 * _MIB
"""The paper does not list its shapes. Its largest memory-bound ones lie just above the first."""
_FEW_ROWS, _LEAST_INTENSITY = (64, 96, 128, 160, 256, 320), {"bf16": 85, "fp8": 95}
_ROOFLINE_ROWS = (128, 256, 512, 1024, 2048, 4096, 8192)
_ROOFLINE_WEIGHTS = (
    (1024, 1024),
    (2048, 2048),
    (4096, 4096),
    (8192, 4096),
    (8192, 8192),
    (16384, 8192),
)
_CHIPS, _LATENCY_BOUND_S = 8, 4e-6
_LEAST_BYTES, _MOST_BYTES = 1024, 500 * _MIB
_DIRECT, _RINGS = "direct", "stepped-rings"
_HEADS, _HEAD_WIDTH, _PAGE_TOKENS = HeadGroups(0, 0, 8, 4), 128, 16
_CHUNK, _ATTENDED = 8192, 131_072
_QWEN: dict[str, Any] = {"model": "qwen2.5-7b", "context": 16_384}
_MOST_BATCH = 64


class RooflinePoint(NamedTuple):
    shape: tuple[int, int, int]
    size_bytes: float
    time_s: float

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def intensity(self) -> float:
        return self.flops / self.size_bytes


class Benchmarks:
    def __init__(
        self, system: System, show: Callable[[str], None], fast_forward: bool = True
    ) -> None:
        self._fast_forward = fast_forward
        self._system, self._show = system, show
        self._peaks = peak_flops_per_s(system)
        self._link_bytes_per_s = system.nic.count * system.fabric.link_bandwidth_bytes_per_s
        self._multiplies: dict[str, dict[tuple[int, int, int], RooflinePoint]] = {}
        self._gather_s, self._decode_s = cache(self._gather), cache(self._decode)

    def rows(self, figures: Mapping[str, Published], quick: bool) -> Iterator[Residual]:
        peaks, qwen = self._peaks, figures["qwen"].value
        recipes: dict[str, Callable[[], float | None]] = {
            "bf16 peak": lambda: 100 * self._rate("bf16", _LARGE) / peaks["bf16"],
            "bf16 large": lambda: (
                100 * min(self._rate("bf16", each) for each in _ABOVE_58_TFLOP) / peaks["bf16"]
            ),
            "bf16 half bandwidth": lambda: self._hbm_percent("bf16", _HALF_BANDWIDTH_BYTES),
            "bf16 bandwidth": lambda: self._hbm_percent("bf16", _MEMORY_BOUND_BYTES),
            "fp8 peak": lambda: 100 * self._rate("fp8", _LARGE) / peaks["fp8"],
            "fp8 bandwidth": lambda: self._hbm_percent("fp8", _MEMORY_BOUND_BYTES),
            "gather latency": lambda: (
                100 * _LATENCY_BOUND_S / self._gather_s(_DIRECT, _LEAST_BYTES)
            ),
            "gather bandwidth": lambda: (
                100 * self._gather_rate(_RINGS, _MOST_BYTES) / self._link_bytes_per_s
            ),
            "crossover": self._crossover_mib,
            "fp4 rate": lambda: self._rate("fp4", _LARGE) / 1e15,
            "fp8 rate": lambda: self._rate("fp8", _LARGE) / 1e15,
            "attention": lambda: self._attention_flops_per_s() / 1e15,
            "all-reduce": lambda: self._bus_rate("all-reduce", self._system.tray.chips) / 1e9,
            "all-to-all": lambda: self._bus_rate("all-to-all", _CHIPS) / 1e9,
            "qwen": lambda: 1 / self._decode_s(1),
            "first token": lambda: 1e3 * self._run(estimate, **_QWEN, phase="prefill").time_s,
            "later token": lambda: 1e3 * self._decode_s(self._batch_for(qwen) or _MOST_BATCH),
        }
        for key, figure in figures.items():
            if not (quick and key in SLOW):
                self._show(figure.fields["name"])
                yield figure.judge(recipes[key](), self._explanation(qwen) if key == "qwen" else "")

    def curves(self, quick: bool) -> dict[str, Any]:
        """The paper's figures 4, 5 and 8. The rooflines have every multiply that was run."""
        self._show("The rooflines and the all-gather curve")
        for dtype, rows, weights in product(
            _LEAST_INTENSITY, _ROOFLINE_ROWS, _ROOFLINE_WEIGHTS[:: 5 if quick else 1]
        ):
            self._multiply(dtype, (rows, *weights))
        sizes = [*(_LEAST_BYTES << power for power in range(0, 19, 1 + quick)), _MOST_BYTES]
        rates = {name: [self._gather_rate(name, n) for n in sizes] for name in (_DIRECT, _RINGS)}
        rates["bound"] = [
            min((_CHIPS - 1) * n / _LATENCY_BOUND_S, self._link_bytes_per_s) for n in sizes
        ]
        rooflines = {dtype: self._roofline(dtype) for dtype in _LEAST_INTENSITY}
        return {"rooflines": rooflines, "all_gather": {"size_bytes": sizes, "bytes_per_s": rates}}

    def _roofline(self, dtype: str) -> dict[str, Any]:
        points = [
            {"shape": p.shape, "intensity": p.intensity, "flops_per_s": p.flops / p.time_s}
            for p in self._multiplies[dtype].values()
        ]
        peak, rate = self._peaks[dtype], self._system.hbm.bandwidth_bytes_per_s
        return {"peak_flops_per_s": peak, "hbm_bytes_per_s": rate, "points": points}

    def _run(self, command: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with quietly(self._fast_forward) as options:
            return command(*given, **named, **options, system=self._system)

    def _multiply(self, dtype: str, shape: tuple[int, int, int]) -> RooflinePoint:
        known = self._multiplies.setdefault(dtype, {})
        if shape not in known:
            time_s = self._run(gemm, *shape, dtype=dtype).time_s
            known[shape] = RooflinePoint(shape, _operand_bytes(dtype, shape), time_s)
        return known[shape]

    def _rate(self, dtype: str, shape: tuple[int, int, int]) -> float:
        point = self._multiply(dtype, shape)
        return point.flops / point.time_s

    def _hbm_percent(self, dtype: str, size_bytes: float) -> float:
        """The best among a few rows by the largest square matrix that keeps within that size."""
        hbm_bytes_per_s, rates = self._system.hbm.bandwidth_bytes_per_s, [0.0]
        for rows in _FEW_ROWS:
            sides = range(math.isqrt(int(size_bytes)) // 64 * 64, 0, -64)
            side = next(n for n in sides if _operand_bytes(dtype, (rows, n, n)) <= size_bytes)
            point = self._multiply(dtype, (rows, side, side))
            if _LEAST_INTENSITY[dtype] <= point.intensity < self._peaks[dtype] / hbm_bytes_per_s:
                rates.append(point.size_bytes / point.time_s)
        return 100 * max(rates) / hbm_bytes_per_s

    def _gather(self, algorithm: str, own_bytes: int) -> float:
        sizes = {"chips": _CHIPS, "size": _CHIPS * own_bytes}
        return float(self._run(collective, "all-gather", **sizes, algorithm=algorithm).time_s)

    def _gather_rate(self, algorithm: str, own_bytes: int) -> float:
        return (_CHIPS - 1) * own_bytes / self._gather_s(algorithm, own_bytes)

    def _crossover_mib(self) -> float | None:
        def rings_win(size_bytes: int) -> bool:
            return self._gather_s(_RINGS, size_bytes) < self._gather_s(_DIRECT, size_bytes)

        low, high = _LEAST_BYTES, _MOST_BYTES
        if not rings_win(high):
            return None
        while high > low * 1.01:
            middle = math.isqrt(low * high)
            low, high = (low, middle) if rings_win(middle) else (middle, high)
        return high / _MIB

    def _bus_rate(self, operation: str, chips: int) -> float:
        return float(self._run(collective, operation, chips=chips, size="1GiB").busbw_bytes_per_s)

    def _attention_flops_per_s(self) -> float:
        """The models' kernel, for a chunk of an 8B model's heads that ends a long context."""
        kernel, heads = Kernel(self._system, name="FP8 attention"), _HEADS.kv_heads * _HEADS.size
        queries, out = (kernel.device.buffer((_CHUNK, heads, _HEAD_WIDTH), bf16) for _ in range(2))
        pages = kernel.device.buffer(_ATTENDED // _PAGE_TOKENS, int32)
        pool = kernel.device.buffer(
            (high(pages.shape[0]), _PAGE_TOKENS, _HEADS.kv_heads, 2, _HEAD_WIDTH), fp8
        )
        attention = Attention([_HEADS], Paged.entry_of(pool, _HEAD_WIDTH, True), Scoring(1))
        try:
            prefill_attention(
                Workspace(kernel), attention, queries, Paged(pool, pages, 0), _ATTENDED, [out]
            )
        except ProgramError as error:
            raise InputError(f"FP8 attention cannot run on this system: {error}") from None
        with quietly(self._fast_forward) as options:
            result = run(kernel, values=False, checks=False, **options)
        if result.findings:
            raise InputError(f"FP8 attention cannot run on this system: {result.findings[0]}")
        # Only the two products count, and only for the keys that the mask leaves.
        return 4 * heads * _HEAD_WIDTH * _CHUNK * (_ATTENDED - _CHUNK / 2) / result.time_s

    def _decode(self, batch: int) -> float:
        return float(self._run(estimate, **_QWEN, batch=batch).time_s)

    def _batch_for(self, tokens_per_s: float) -> int | None:
        batches = range(1, _MOST_BATCH + 1)
        at = bisect_left(batches, True, key=lambda n: n / self._decode_s(n) >= tokens_per_s)
        return batches[at] if at < len(batches) else None

    def _explanation(self, tokens_per_s: float) -> str:
        if (batch := self._batch_for(tokens_per_s)) is None:
            return f"No batch up to {_MOST_BATCH} explains it."
        return (
            f"A batch of {batch} explains it, with {batch / self._decode_s(batch):,.0f} tokens/s."
        )


def _operand_bytes(dtype: str, shape: tuple[int, int, int]) -> float:
    m, n, k = shape
    return (m + n) * k * format_named(dtype).element_bits / 8 + m * n * bf16.group_bytes
