"""Clock profiles: prefill runs everything at full speed, and decode lowers the compute clock."""

from dataclasses import replace

from maiaray.errors import InputError
from maiaray.inputs.yaml_tree import Node
from maiaray.systems import units
from maiaray.systems.keys import KEYS, suggest
from maiaray.systems.schema import Parameter, System
from maiaray.systems.settings import USER_TAG, Setting, read_setting

PREFILL, DECODE = "prefill", "decode"
COMPUTE_CLOCK = "clock.compute"


def check_profile(profile: object) -> None:
    if profile not in (PREFILL, DECODE):
        name = str(profile)
        hint = f"{suggest(name, (PREFILL, DECODE))} The profiles are: {PREFILL}, {DECODE}."
        raise InputError(f"Unknown clock profile {units.quote(name)}. {hint.lstrip()}")


def decode_clock(prefill: System, share: Setting) -> Setting:
    """`clock.compute` in the decode profile, where `share` is `clock.decode_compute`."""
    clock_hz = prefill.clock.compute_hz * prefill.clock.decode_compute_ppm // units.PPM
    full = prefill.prefill_clock
    tags = (full.tag, share.parameter.tag)
    # A product is as uncertain as its least certain factor.
    tag = next((tag for tag in (USER_TAG, "A") if tag in tags), "D")
    source = f"The decode profile: {share.parameter.text} (clock.decode_compute) of {full.text}."
    text = units.format_quantity(clock_hz, units.FREQUENCY)
    parameter = Parameter(COMPUTE_CLOCK, clock_hz, full.unit, text, tag, source)
    return Setting(clock_hz, parameter, f"{share.origin}, in the decode profile")


def prefill_clock(system: System, current: Setting) -> Setting:
    """Undo the profile of a loaded system, whose `clock.compute` is now `current`."""
    clock = system.clock
    if current.parameter in system.parameters:
        full = system.prefill_clock
        return replace(_clock(f"{full.value} Hz", current), parameter=full)
    if system.profile != DECODE or not clock.decode_compute_ppm:
        return current
    # Edited in Python. Rounding up makes the decode profile give back exactly that clock.
    return _clock(f"{-(-clock.compute_hz * units.PPM // clock.decode_compute_ppm)} Hz", current)


def _clock(text: str, like: Setting) -> Setting:
    node = Node(text, like.origin)
    return read_setting(KEYS[COMPUTE_CLOCK], node, like.parameter.tag, like.parameter.source)
