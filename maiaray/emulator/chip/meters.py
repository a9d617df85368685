"""The events that a chip counts for each of its units."""

from enum import IntEnum


class Meter(IntEnum):
    BF16_MACS = 0
    FP8_MACS = 1
    FP6_MACS = 2
    FP4_MACS = 3
    VECTOR_SLOTS = 4
    TENSOR_CYCLES = 5
    VECTOR_CYCLES = 6
    OPERAND_BYTES = 7
    """Read and written in tile SRAM by the tensor unit and the vector processor."""
    ISSUES = 8
