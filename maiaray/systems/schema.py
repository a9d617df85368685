"""What a system description holds.

A parameter's key is `section.field` without the field's unit suffix, so
`Hbm.bandwidth_bytes_per_s` is `hbm.bandwidth`. Cycles are those of `clock.compute`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    clusters: int
    tiles_per_cluster: int

    @property
    def tiles(self) -> int:
        return self.clusters * self.tiles_per_cluster


@dataclass(frozen=True)
class Clock:
    compute_hz: int


@dataclass(frozen=True)
class TensorUnit:
    """Each cycle multiplies a `rows` x depth block by a depth x `columns` block."""

    rows: int
    columns: int
    depth_bf16: int
    depth_fp8: int
    depth_fp6: int
    depth_fp4: int
    startup_cycles: int


@dataclass(frozen=True)
class VectorProcessor:
    lanes_int8: int
    lanes_16bit: int
    lanes_32bit: int
    slots: int
    """Simple operations that each lane starts per cycle."""
    transcendental_slots: int
    """Slots taken by a division, root, exponential or sine."""
    startup_cycles: int


@dataclass(frozen=True)
class Unit:
    """A tile or a cluster: its SRAM, its DMA engines and its semaphore block."""

    sram_capacity_bytes: int
    sram_bandwidth_bytes_per_cycle: int
    dma_engines: int
    dma_bandwidth_bytes_per_cycle: int
    dma_latency_cycles: int
    semaphores: int


@dataclass(frozen=True)
class Device:
    semaphores: int


@dataclass(frozen=True)
class Noc:
    cluster_bandwidth_bytes_per_cycle: int
    """One cluster's network, between its SRAM and its tiles."""
    port_bandwidth_bytes_per_cycle: int
    """One cluster's port on the global network."""
    global_bandwidth_bytes_per_cycle: int
    burst_bytes: int
    """Transfers take turns on a shared resource in pieces of this size."""


@dataclass(frozen=True)
class Hbm:
    capacity_bytes: int
    bandwidth_bytes_per_s: int
    efficiency_ppm: int
    """The share of `bandwidth` that long streams sustain, in millionths."""
    latency_ps: int


@dataclass(frozen=True)
class Control:
    queue_depth: int
    issue_cycles: int
    local_signal_cycles: int
    remote_signal_cycles: int
    launch_ps: int


@dataclass(frozen=True)
class Nic:
    count: int
    channels: int
    """Pairs of send and receive queues."""
    startup_ps: int
    """From the start of a send or receive until the NIC acts on it."""
    latency_ps: int
    """A packet's way through one NIC, out or in."""


@dataclass(frozen=True)
class Fabric:
    link_bandwidth_bytes_per_s: int
    payload_bytes: int
    header_bytes: int


@dataclass(frozen=True)
class Tray:
    links: tuple[tuple[int, ...], ...]
    """Direct links between each pair of chips, as a symmetric matrix."""
    cable_latency_ps: int

    @property
    def chips(self) -> int:
        return len(self.links)


@dataclass(frozen=True)
class Parameter:
    """One number of a description, with where it came from."""

    key: str
    value: int | float | tuple[tuple[int, ...], ...]
    """In `unit`, which is a base unit: B, B/s, s, Hz, cycles and so on."""
    unit: str
    text: str
    tag: str
    source: str


@dataclass(frozen=True)
class System:
    name: str
    description: str
    chip: Layout
    clock: Clock
    tensor: TensorUnit
    vector: VectorProcessor
    tile: Unit
    cluster: Unit
    device: Device
    noc: Noc
    hbm: Hbm
    control: Control
    nic: Nic
    fabric: Fabric
    tray: Tray
    parameters: tuple[Parameter, ...]
