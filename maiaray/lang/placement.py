"""Where a buffer of the device lies. By default it is interleaved over every HBM stack."""

from typing import Literal, TypedDict

from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Buffer
from maiaray.lang.argument_checks import fixed, refuse, require_known
from maiaray.systems.schema import Hbm


class Placement(TypedDict, total=False):
    host: bool
    """In the host's memory, which the device's DMA reaches over the host link."""
    region: int | Literal["split"]
    """In one HBM region, or in equal consecutive parts, one in each."""
    stack: int
    """In one HBM stack."""


def placed(buffer: Buffer, placement: Placement, hbm: Hbm) -> Buffer:
    require_known(placement, Placement.__optional_keys__)
    chosen = ["host"] if placement.get("host") else []
    chosen += [key for key in ("region", "stack") if placement.get(key) is not None]
    if not chosen:
        return buffer
    if len(chosen) > 1 or buffer.level != Level.DEVICE:
        refuse("only the device's buffers are placed, by one of host, region and stack.")
    if chosen == ["host"]:
        return buffer._replace(host=True)
    if placement.get("region") == "split":
        return buffer._replace(split=True)
    if isinstance(placement.get("region"), str):
        refuse(f"a region is a number or 'split', not {placement['region']!r}.")
    count = hbm.stacks if chosen == ["stack"] else hbm.regions
    index = fixed(placement.get(chosen[0]), f"a {chosen[0]}")
    if not 0 <= index < count:
        refuse(f"there is no HBM {chosen[0]} {index} among {count}.")
    width = hbm.stacks // count
    return buffer._replace(stacks=range(index * width, (index + 1) * width))
