"""Natural mistakes that Python would accept without a word."""

from pathlib import Path

import numpy as np
import pytest

import maiaray
from maiaray.lang import Kernel, fp32, int32
from maiaray.operators import Operators, relu
from tests.helpers.run_results import run_clean


def swapped_buffers(kernel, ops, x):
    p, q = kernel.device.buffer(4, fp32), kernel.device.buffer(4, fp32)
    for _ in kernel.loop(3):
        kernel.device.dma.copy(p, q)
        p, q = q, p


def carried_result(kernel, ops, x):
    for _ in kernel.loop(3):
        x = ops.map(relu, x)


def if_instead_of_with(kernel, ops, x):
    if kernel.when(kernel.rank == 1):
        kernel.device.dma.sync()


def one_cluster(kernel, ops, x):
    with kernel.when(kernel.cluster.index == 0):
        ops.map(relu, x)


def after_free(kernel, ops, x):
    result = ops.copy(x)
    ops.free(result)
    ops.copy(x)
    ops.copy(result)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (swapped_buffers, "uses `p` and then gives the name to another tensor"),
        (carried_result, "uses `x` and then gives the name"),
        (if_instead_of_with, "Write `with kernel.when"),
        (lambda k, ops, x: k.when(k.rank == 1), "Write `with kernel.when"),
        (one_cluster, "cluster.index"),
        (lambda k, ops, x: ops.copy(x[k.cluster.index]), "cluster.index"),
        (after_free, "has been freed"),
        (lambda k, ops, x: ops.map_rows(lambda v: v - v.mean(0), x), "only along the last axis"),
        (lambda k, ops, x: ops.map_rows(lambda v: v + v.positions(-2), x), "only along the last"),
        (lambda k, ops, x: k.tile.ring(8, fp32, 3), "is text, not 3"),
        (lambda k, ops, x: k.operation(3).__enter__(), "is text, not 3"),
        (lambda k, ops, x: k.tile.index > 1 & k.tile.index, "each in brackets"),
        (lambda k, ops, x: ops.map_rows(lambda v: v.sum(keepdims=True), x), "always keeps"),
        (lambda k, ops, x: ops.map_rows(np.exp, x), "such as x.exp"),
        (lambda k, ops, x: Operators(k).copy(x), "earlier operators"),
    ],
)
def test_a_trap_is_refused(write, words):
    kernel = Kernel(chips=2)
    ops, x = Operators(kernel), kernel.input("x", np.ones((40, 5)), fp32)

    def build():
        write(kernel, ops, x)
        kernel.build()

    with pytest.raises(maiaray.ProgramError, match=words):
        build()


def test_what_only_looks_like_one_is_not():
    kernel = Kernel()
    first, second = Operators(kernel, sram=0.5), Operators(kernel)
    x, out = (
        kernel.input("x", np.arange(12).reshape(6, 2), int32),
        kernel.output("y", (6, 2), int32),
    )
    row = first.copy(second.copy(x))[0]
    for turn in kernel.loop(6):
        row = x[turn]
        with kernel.when((turn < 2) | (turn > 1) & (turn < 9)):
            kernel.device.dma.copy(row, out[turn], wait=None, signal=None)
    kernel.expect(out, np.arange(12).reshape(6, 2))
    assert run_clean(kernel).correct


def test_a_wrong_result_shows_enough_digits():
    kernel = Kernel()
    out = kernel.output("y", 1, int32)
    kernel.device.dma.copy(kernel.input("x", [1234567], int32), out)
    kernel.expect(out, [1234568])
    assert "is 1234567, not 1234568" in maiaray.run(kernel).findings[0].message


@pytest.mark.parametrize(
    "options", [{"system": "maia300"}, {"overrides": ["hbm.latency=1us"]}, {"profile": "decode"}]
)
def test_a_file_that_ignores_the_system_is_refused_when_one_is_chosen(options):
    Path("own.py").write_text("from maiaray.lang import *\nbuild = lambda system, n=1: Kernel()\n")
    run_clean("own.py")
    with pytest.raises(maiaray.InputError, match="would do nothing"):
        maiaray.run("own.py", **options)
    with pytest.raises(maiaray.InputError, match=r"named 'N'\. There are n\."):
        maiaray.run("own.py", {"N": 2})
