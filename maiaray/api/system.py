"""What a system is made of, and where each of its numbers came from."""

from dataclasses import asdict, dataclass
from typing import Unpack

from maiaray.api.options.commands import SystemInfoOptions
from maiaray.api.options.registry import takes_options
from maiaray.api.options.shared import File
from maiaray.api.session.result import JsonResult
from maiaray.systems import Parameter, System, load_system, shipped_names
from maiaray.systems.wiring import Wiring

FLOPS_PER_MULTIPLY_ADD = 2


@dataclass(frozen=True, kw_only=True)
class SystemInfo(JsonResult):
    name: str
    description: str
    profile: str
    chips: int
    """In the whole pod."""
    wiring: str
    """The names of its chips and switches."""
    peak_flops_per_s: dict[str, int]
    """Of one chip's tensor units, by dtype."""
    parameters: tuple[Parameter, ...]


@takes_options("system")
def system(name: File | System = "maia200", **options: Unpack[SystemInfoOptions]) -> SystemInfo:
    """Describe a shipped system or a YAML file, after any overrides and clock profile."""
    loaded = load_system(name, options["overrides"], options["profile"])
    return SystemInfo(
        name=loaded.name,
        description=loaded.description,
        profile=loaded.profile,
        chips=Wiring(loaded).chips,
        wiring=Wiring(loaded).naming(),
        peak_flops_per_s=peak_flops_per_s(loaded),
        parameters=loaded.parameters,
    )


def list_systems() -> list[SystemInfo]:
    """Describe every shipped system, in order of name."""
    return [system(name) for name in shipped_names()]


def peak_flops_per_s(loaded: System) -> dict[str, int]:
    tensor = loaded.tensor
    cluster_cycles_per_s = sum(map(loaded.clock.rated_hz, range(loaded.chip.clusters)))
    tile_cycles_per_s = loaded.chip.tiles_per_cluster * cluster_cycles_per_s
    outputs_per_s = tile_cycles_per_s * tensor.rows * tensor.columns
    return {
        field.removeprefix("depth_"): outputs_per_s * depth * FLOPS_PER_MULTIPLY_ADD
        for field, depth in asdict(tensor).items()
        if field.startswith("depth_")
    }
