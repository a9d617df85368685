"""Codes of 4, 6 or 8 bits in rows of bytes, the first code in the lowest bits."""

import math

import numpy as np

from maiaray.numerics.rounding import Array


def codes_per_group(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def pack(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    count = codes_per_group(bits)
    size_bytes = count * bits // 8
    packed = np.empty((len(codes), codes.shape[1] * bits // 8), np.uint8)
    for byte in range(size_bytes):
        # Each byte holds the end of one code and the start of the next.
        first, used_bits = divmod(8 * byte, bits)
        low, high = codes[:, first::count], codes[:, first + 1 :: count]
        packed[:, byte::size_bytes] = (low >> used_bits) | (high << (bits - used_bits))
    return packed


def unpack(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    count = codes_per_group(bits)
    size_bytes = count * bits // 8
    codes = np.empty((len(packed), packed.shape[1] * 8 // bits), np.uint8)
    for index in range(count):
        byte, used_bits = divmod(index * bits, 8)
        code = packed[:, byte::size_bytes] >> used_bits
        if used_bits + bits > 8:
            code |= packed[:, byte + 1 :: size_bytes] << (8 - used_bits)
        codes[:, index::count] = code & ((1 << bits) - 1)
    return codes
