"""Rotary position embedding: how fast each pair of a head's dimensions turns."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rope:
    """Dimension `i` of a head pairs with `i + head_dim / 2`, as in Hugging Face checkpoints."""

    theta: float = 10_000.0
    scaling: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    # Only llama3 scaling reads these three.
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_context: int = 8192

    def inverse_frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position for each of the `head_dim / 2` pairs."""
        # Each step rounds to FP32 as in transformers, since positions multiply any difference.
        # Only the power is taken in FP64, because FP32 versions of it differ between CPUs.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        powers = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = np.reciprocal(powers)
        if self.scaling == "default":
            return frequencies
        if self.scaling == "linear":
            return np.asarray(frequencies / self.factor, dtype=np.float32)

        # Pairs that turn often within the original context keep their speed, those that turn
        # rarely are slowed by the whole factor, and the rest are blended.
        turns = self.original_context / (2 * math.pi / frequencies)
        band = self.high_frequency_factor - self.low_frequency_factor
        kept = np.clip((turns - self.low_frequency_factor) / band, 0, 1)
        blended = (1 - kept) * frequencies / self.factor + kept * frequencies
        return np.asarray(blended, dtype=np.float32)
