"""What a system is made of, and where each of its numbers came from."""

import dataclasses
import os
from dataclasses import dataclass

from maiaray.systems import Overrides, Parameter, System, load_system, shipped_names

_FLOPS_PER_MULTIPLY_ADD = 2


@dataclass(frozen=True)
class SystemInfo:
    name: str
    description: str
    chips: int
    peak_flops_per_s: dict[str, int]
    """Of one chip's tensor units, by dtype."""
    parameters: tuple[Parameter, ...]


def system(
    name: str | os.PathLike[str] | System = "maia200", *, overrides: Overrides = ()
) -> SystemInfo:
    """Describe a shipped system or a YAML file, after any overrides."""
    loaded = load_system(name, overrides)
    return SystemInfo(
        name=loaded.name,
        description=loaded.description,
        chips=loaded.tray.chips,
        peak_flops_per_s=_peak_flops_per_s(loaded),
        parameters=loaded.parameters,
    )


def list_systems() -> list[SystemInfo]:
    """Describe every shipped system, in order of name."""
    return [system(name) for name in shipped_names()]


def _peak_flops_per_s(loaded: System) -> dict[str, int]:
    tensor = loaded.tensor
    outputs_per_s = loaded.chip.tiles * tensor.rows * tensor.columns * loaded.clock.compute_hz
    return {
        field.removeprefix("depth_"): outputs_per_s * depth * _FLOPS_PER_MULTIPLY_ADD
        for field, depth in dataclasses.asdict(tensor).items()
        if field.startswith("depth_")
    }
