"""From a name or file, overrides and a clock profile, to a checked `System`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from maiaray.errors import InputError, quote
from maiaray.inputs.yaml_tree import Node, parse_yaml
from maiaray.systems import units
from maiaray.systems.files import Description, read_description
from maiaray.systems.keys import KEYS, SECTIONS, Key, find_key, suggest
from maiaray.systems.limits import check_system
from maiaray.systems.schema import Parameter, System
from maiaray.systems.settings import USER_TAG, Setting, exact_text, read_setting

Overrides = Mapping[str, object] | Sequence[str]

_MISSING_KEYS_SHOWN = 6
PREFILL, DECODE = "prefill", "decode"
"""Prefill runs everything at full speed, and decode lowers the compute clock."""
COMPUTE_CLOCK = "clock.compute"


def load_system(
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
) -> System:
    """Load a shipped system by name, a YAML file, or a `System`, and apply overrides.

    Overrides are `{"hbm.bandwidth": "3.5TB/s"}` or `["hbm.bandwidth=3.5TB/s"]`; the last for a
    key wins. `profile` is "prefill" or "decode", and acts on the clock after the overrides; by
    default a `System` keeps its own. Anything unusable raises `InputError`, naming the place and
    the cause.
    """
    if profile is None:
        profile = system.profile if isinstance(system, System) else PREFILL
    if profile not in (PREFILL, DECODE):
        hint = f"{suggest(str(profile), (PREFILL, DECODE))} The profiles are: {PREFILL}, {DECODE}."
        raise InputError(f"Unknown clock profile {quote(str(profile))}. {hint.lstrip()}")
    description = _describe(system) if isinstance(system, System) else read_description(system)
    settings = dict(description.settings)
    for name, value in _pairs(overrides):
        origin = f"override {quote(f'{name}={value}')}"
        key = find_key(name, origin)
        replaced = settings.get(name)
        was = f"; was {replaced.parameter.text}" if replaced else ""
        setting = read_setting(key, _as_node(key, value, origin), USER_TAG, f"Overridden{was}.")
        if replaced and not setting.parameter.unit:  # A bare count keeps its noun.
            parameter = replace(setting.parameter, unit=replaced.parameter.unit)
            setting = replace(setting, parameter=parameter)
        settings[name] = setting
    prefill = _build(replace(description, settings=settings))
    if profile == PREFILL:
        return prefill
    lowered = _decode_clock(prefill, settings["clock.decode_compute"])
    decode = _build(replace(description, settings={**settings, COMPUTE_CLOCK: lowered}))
    return replace(decode, profile=profile, prefill_clock=prefill.prefill_clock)


def _pairs(overrides: Overrides) -> Iterator[tuple[str, object]]:
    if isinstance(overrides, Mapping):
        yield from ((str(name), value) for name, value in overrides.items())
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        name, equals, value = str(override).partition("=")
        if not equals:
            raise InputError(
                f"override {quote(name)}: expected KEY=VALUE, such as `hbm.capacity=1GB`."
            )
        yield name.strip(), value.strip()


def _as_node(key: Key, value: object, origin: str) -> Node:
    if key.rank and isinstance(value, str) and value:
        return Node(parse_yaml(value, origin).value, origin)
    if isinstance(value, list | tuple):
        return Node([_as_node(replace(key, rank=0), v, origin) for v in value], origin)
    return Node(str(value), origin)


def _describe(system: System) -> Description:
    """Take a `System` apart again. Its fields decide, since `replace` may have changed them."""
    origin = f"system {quote(system.name)}"
    parameters = {parameter.key: parameter for parameter in system.parameters}
    settings: dict[str, Setting] = {}
    for key in KEYS.values():
        value = getattr(getattr(system, key.section), key.field)
        node = _as_node(key, value if key.rank else exact_text(value, key), origin)
        setting = read_setting(key, node, USER_TAG, "Set in Python.")
        known = parameters.get(key.name)
        if known and known.value == setting.parameter.value:
            setting = replace(setting, parameter=known)
        settings[key.name] = setting
    settings[COMPUTE_CLOCK] = _prefill_clock(system, settings[COMPUTE_CLOCK])
    return Description(system.name, system.description, settings, origin, system.fitted_to)


def _build(description: Description) -> System:
    settings = description.settings
    if missing := [name for name in KEYS if name not in settings]:
        more = len(missing) - _MISSING_KEYS_SHOWN
        raise InputError(
            f"{description.origin}: missing {', '.join(missing[:_MISSING_KEYS_SHOWN])}"
            f"{f' and {more} more' if more > 0 else ''}. "
            "Give every key, or inherit the rest with `extends: maia200`."
        )
    fields: dict[str, dict[str, object]] = {section: {} for section in SECTIONS}
    for key in KEYS.values():
        fields[key.section][key.field] = settings[key.name].stored
    system = System(
        name=description.name,
        description=description.summary,
        parameters=tuple(settings[name].parameter for name in KEYS),
        fitted_to=description.fitted_to,
        prefill_clock=settings[COMPUTE_CLOCK].parameter,
        **{section: kind(**fields[section]) for section, kind in SECTIONS.items()},
    )
    check_system(system, settings)
    return system


def _decode_clock(prefill: System, share: Setting) -> Setting:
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


def _prefill_clock(system: System, current: Setting) -> Setting:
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
