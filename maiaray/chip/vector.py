"""Runs a vector program on values. Lanes compute in FP32."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maiaray.chip.running import Running
from maiaray.isa.vector import VectorProgram

_ONE = np.float32(1)

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negative": np.negative,
    "absolute": np.absolute,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": lambda a, b: np.less(a, b).astype(np.float32),
    "less_equal": lambda a, b: np.less_equal(a, b).astype(np.float32),
    "equal": lambda a, b: np.equal(a, b).astype(np.float32),
    "where": np.where,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: _ONE / np.sqrt(a),
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.add.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "argmax": lambda a, axis, keepdims: a.argmax(axis, keepdims=keepdims).astype(np.float32),
}


def run_vector_program(steps: VectorProgram, running: Running) -> None:
    results: list[Any] = []
    stores = []
    for code, sources, immediates in steps:
        operands = [results[source] for source in sources]
        index = int(immediates[0]) if immediates and code != "constant" else 0
        if code in _ELEMENTWISE:
            result = _ELEMENTWISE[code](*operands)
        elif code == "load":
            result = running.read(index)
        elif code == "constant":
            result = np.float32(immediates[0])
        elif code == "store":
            result = np.array(operands[0])
            stores.append((index, result))
        elif code in _REDUCTIONS:
            result = _REDUCTIONS[code](operands[0], index, keepdims=True)
        elif code == "scalar":
            result = np.float32(running.arguments[1 + index])
        elif code == "iota":
            count = np.arange(operands[0].shape[index], dtype=np.float32)
            result = count.reshape(-1, *[1] * (-index - 1))
        elif code == "slice":
            result = operands[0][..., index : int(immediates[1])]
        else:
            result = np.concatenate(operands, axis=-1)
        results.append(result)
    # Last, since an output may be the window that a later step still reads.
    for output, result in stores:
        running.write(output, result)
