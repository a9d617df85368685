"""A model laid out on chips: whether it fits, and each chip's programs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maiaray.errors import CapacityError, InputError, ProgramError
from maiaray.isa.program import Level, Program
from maiaray.lang import Kernel
from maiaray.models.config import ModelConfig
from maiaray.models.decoder import TOKENS, Decoder, Step
from maiaray.models.sharding import Shape, require_possible, shard, widest
from maiaray.models.weights import cache_layout, size_bytes, weight_layout
from maiaray.runtime.orders import HostWrite
from maiaray.systems import System
from maiaray.systems.units import format_bytes


@dataclass(frozen=True)
class TokenLoader:
    tokens: Sequence[int]

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        yield HostWrite(TOKENS, 0, np.array(self.tokens, np.int32))


class Deployment:
    def __init__(self, config: ModelConfig, system: System, tp: int) -> None:
        self._config, self._system = config, system
        self.tp = require_possible(tp, config, system)
        self._shapes = [shard(config, self.tp, rank).shape for rank in range(self.tp)]

    def programs(self, name: str, step: Step) -> list[Program]:
        """One for each chip. Raises InputError if the model does not fit."""
        built = {shape: self._program(name, shape, step) for shape in self._largest_first(step)}
        return [built[shape] for shape in self._shapes]

    def weight_bytes(self) -> int:
        return sum(size_bytes(weight_layout(self._config, shape)) for shape in self._shapes)

    def kv_bytes(self, step: Step) -> int:
        return sum(self._kv_bytes(shape, step) for shape in self._shapes)

    def _program(self, name: str, shape: Shape, step: Step) -> Program:
        try:
            kernel = Kernel(self._system, chips=self.tp, name=name)
            Decoder(kernel, self._config, shape, step).write()
            return kernel.build()
        except ProgramError as error:
            if isinstance(error, CapacityError) and error.memory == Level.DEVICE.memory_name:
                raise self._misfit(shape, step, error.needed_bytes) from None
            raise InputError(f"The model cannot run on {self._system.name}. {error}") from None

    def _misfit(self, shape: Shape, step: Step, needed: int) -> InputError:
        capacity = self._system.hbm.capacity_bytes
        weights, kv = size_bytes(weight_layout(self._config, shape)), self._kv_bytes(shape, step)
        wider = "a higher --tp, " * (self.tp < widest(self._config, self._system))
        return InputError(
            f"The model does not fit, by {format_bytes(needed - capacity)} on chip "
            f"{self._shapes.index(shape)}: {format_bytes(weights)} of weights, "
            f"{format_bytes(kv)} of KV cache and {format_bytes(needed - weights - kv)} of "
            f"working space, in {format_bytes(capacity)} of HBM. "
            f"Try {wider}fewer tokens, or --set hbm.capacity."
        )

    def _kv_bytes(self, shape: Shape, step: Step) -> int:
        return size_bytes(cache_layout(self._config, shape, step.batch, step.positions))

    def _largest_first(self, step: Step) -> list[Shape]:
        """So that a model that does not fit is reported for its fullest chip."""
        return sorted(
            dict.fromkeys(self._shapes),
            key=lambda shape: (
                -size_bytes(weight_layout(self._config, shape)) - self._kv_bytes(shape, step)
            ),
        )
