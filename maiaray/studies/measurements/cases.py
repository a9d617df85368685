"""What was timed on real hardware."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["multiply", "collective", "tpot", "ttft"]
KINDS: tuple[Kind, ...] = ("multiply", "collective", "tpot", "ttft")

_MARK_LETTERS = 8


@dataclass(frozen=True)
class GemmCase:
    dtype: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"gemm {self.m} {self.n} {self.k} {self.dtype}"


@dataclass(frozen=True)
class CollectiveCase:
    operation: str
    chips: int
    size_bytes: int
    hosts: tuple[int, ...] = ()
    """How many of the chips each host had, if there were several."""

    def __str__(self) -> str:
        spread = f" in {len(self.hosts)} hosts" * bool(self.hosts)
        return f"{self.operation} of {self.size_bytes} B on {self.chips} chips{spread}"

    def chip_numbers(self, tray_chips: int) -> list[int]:
        """Each host begins a tray of its own."""
        numbers: list[int] = []
        for count in self.hosts:
            first = (numbers[-1] // tray_chips + 1) * tray_chips if numbers else 0
            numbers += range(first, first + count)
        return numbers


@dataclass(frozen=True)
class ServingCase:
    """Requests of one length, with a fixed number under way."""

    model: str
    weights: str | None
    kv: str | None
    tp: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    chunk_tokens: int | None = None

    def __str__(self) -> str:
        formats = [self.weights, self.kv and f"KV in {self.kv}"]
        chunks = [self.chunk_tokens and f"chunks of {self.chunk_tokens}"]
        load = f"{self.concurrency} at once, {self.input_tokens} in, {self.output_tokens} out"
        return ", ".join(
            str(each) for each in (self.model, *formats, f"tp {self.tp}", load, *chunks) if each
        )


Case = GemmCase | CollectiveCase | ServingCase


@dataclass(frozen=True)
class Measurement:
    case: Case
    kind: Kind
    time_s: float
    file: str
    line: int

    @property
    def name(self) -> str:
        return (
            f"{self.kind} of {self.case}" if isinstance(self.case, ServingCase) else str(self.case)
        )

    @property
    def origin(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def mark(self) -> str:
        """How a system file remembers it, however its own file is saved or sorted."""
        case = replace(self.case, hosts=()) if isinstance(self.case, CollectiveCase) else self.case
        name = replace(self, case=case).name
        return hashlib.sha256(f"{name} {self.time_s:.6e}".encode()).hexdigest()[:_MARK_LETTERS]
