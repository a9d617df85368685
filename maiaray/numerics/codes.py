"""The bit patterns of single elements: which code a value gets, and which value a code has."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from maiaray.numerics.packing import pack, unpack
from maiaray.numerics.rounding import Array, Random, to_integers, to_whole


@dataclass(frozen=True)
class FloatCoding:
    """Sign, exponent and mantissa, with subnormals and IEEE 754's rule for the bias."""

    exponent_bits: int
    mantissa_bits: int
    # What the highest codes mean: infinity and NaNs, one NaN, or more numbers.
    specials: Literal["ieee", "nan", "none"]
    _nearest: dict[bool, Array] = field(default_factory=dict, compare=False, repr=False)

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def largest_exponent(self) -> int:
        return (self._largest_code >> self.mantissa_bits) - 1 + self._smallest_exponent

    @property
    def _smallest_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))

    @property
    def _sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def _largest_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa_bits, "nan": 1, "none": 0}[self.specials]
        return self._sign_bit - 1 - reserved

    def codes(self, floats: Array, saturate: bool, random: Random) -> Array:
        """The codes of floats, as unsigned integers."""
        # Every larger value, and NaN, overflows as this one does.
        beyond = np.float64(2.0 ** (self.largest_exponent + 1))
        magnitudes = np.fmin(np.abs(floats), beyond)
        exponents = np.frexp(np.maximum(magnitudes, 2.0**self._smallest_exponent))[1] - 1
        steps = to_whole(np.ldexp(magnitudes, self.mantissa_bits - exponents), random)
        # A mantissa that rounds up past its last step carries into the exponent.
        codes = (exponents - self._smallest_exponent).astype(np.uint32) << self.mantissa_bits
        codes += steps.astype(np.uint32)
        overflows = not saturate and self.specials != "none"
        np.minimum(codes, self._largest_code + overflows, out=codes)
        codes[np.signbit(floats)] |= self._sign_bit
        codes[np.isnan(floats)] = 0 if self.specials == "none" else self._sign_bit - 1
        narrowed: Array = codes.astype(np.min_scalar_type(self._sign_bit))
        return narrowed

    def to_bytes(self, floats: Array, saturate: bool, random: Random) -> Array:
        """Rows of floats as rows of packed bytes."""
        if random is not None or floats.dtype != np.float32:
            return pack(self.codes(floats, saturate, random), self.bits)
        # The upper half of an FP32, with a sticky bit for the lower, decides a code of 8 bits.
        if saturate not in self._nearest:
            halves = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
            self._nearest[saturate] = self.codes(halves, saturate, None)
        words = floats.view(np.uint32)
        keys = words & 0xFFFF
        keys += 0xFFFF
        keys |= words
        keys >>= 16
        return pack(self._nearest[saturate].take(keys), self.bits)

    def from_bytes(self, packed: Array) -> Array:
        """Rows of packed bytes as rows of FP32."""
        return self._values.take(unpack(packed, self.bits))

    @cached_property
    def _values(self) -> Array:
        fields, mantissas = np.divmod(np.arange(self._sign_bit), 1 << self.mantissa_bits)
        steps = mantissas + (fields > 0) * 2.0**self.mantissa_bits
        exponents = np.maximum(fields, 1) - 1 + self._smallest_exponent
        values = steps * 2.0 ** (exponents - self.mantissa_bits)
        values[self._largest_code + 1 :] = np.nan
        if self.specials == "ieee":
            values[self._largest_code + 1] = np.inf
        return np.concatenate([values, -values], dtype=np.float32)


class FixedCoding:
    """The INT8 of MX blocks: two's complement, with six bits after the point."""

    bits = 8
    largest_exponent = 0
    _STEP = 2.0**-6

    def to_bytes(self, floats: Array, saturate: bool, random: Random) -> Array:
        # There is no code for overflow, and wrapping would flip a block's largest element.
        return to_integers(floats / self._STEP, np.dtype(np.int8), True, random).view(np.uint8)

    def from_bytes(self, packed: Array) -> Array:
        return packed.view(np.int8) * np.float32(self._STEP)


Coding = FloatCoding | FixedCoding
