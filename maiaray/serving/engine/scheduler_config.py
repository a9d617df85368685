"""How a replica forms its steps."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["both", "prefill", "decode"]


@dataclass(frozen=True)
class SchedulerConfig:
    max_batch: int = 256
    chunk_tokens: int = 2048
    """The most rows in a step that prefills."""
    prefix_cache: bool = True
    spill: bool = True
    speculate: int = 0
    acceptance: float = 0
    kv_tokens: int | None = None

    @property
    def most_answers(self) -> int:
        return self.max_batch * (1 + self.speculate)
