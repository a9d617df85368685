"""What `--fault` takes."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches

from maiaray.emulator.sim.events import NEVER_PS
from maiaray.errors import InputError, quote
from maiaray.systems.units import PPM, PS_PER_S, TIME, parse_quantity
from maiaray.systems.wiring import Wiring

CERTAIN = 1 << 62
"""A probability of 1."""

_LONGEST_PS = 10**15
_SLOWEST = 0.001
_EXAMPLES = {
    "loss": "0.01",
    "link-loss": "0:1:0.05",
    "link-down": "0:1",
    "link-delay": "0:1:10ms",
    "switch-down": "rack0-plane1",
    "slow-chip": "3:0.5",
    "chip-down": "3@20us",
}


@dataclass(frozen=True)
class Fault:
    text: str
    start_ps: int = 0
    end_ps: int = NEVER_PS
    nodes: range | None = None
    """It affects the links of these nodes, or all links if None."""
    others: range | None = None
    """If given, only their links to these."""
    link: int | None = None
    """If given, only this one of parallel links."""
    loss: int = 0
    """A probability in units of 1 / `CERTAIN`, for each packet on each link."""
    delay_ps: int = 0
    down: bool = False
    """Routes learn to avoid it, which they do not for loss."""
    chip: int | None = None
    """The chip that it slows or stops."""
    pace_ppm: int = PPM

    @property
    def on_links(self) -> bool:
        return bool(self.loss or self.delay_ps)

    def affects(self, a: int, b: int, link: int) -> bool:
        if not self.on_links or self.link not in (None, link):
            return False
        return self.nodes is None or any(
            near in self.nodes and (self.others is None or far in self.others)
            for near, far in ((a, b), (b, a))
        )


def parse_faults(
    texts: str | Iterable[str], wiring: Wiring, latest_ps: int = _LONGEST_PS
) -> tuple[Fault, ...]:
    faults = []
    for text in [texts] if isinstance(texts, str) else texts:
        try:
            faults.append(_parse(str(text).strip(), wiring, latest_ps))
        except InputError as error:
            raise InputError(f"--fault {quote(str(text))}: {error}") from None
    return tuple(faults)


def require_in_job(faults: Iterable[Fault], chips: Collection[int], wiring: Wiring) -> None:
    """A fault on a chip that does not run would do nothing, and is most likely a slip."""
    for fault in faults:
        for nodes in (fault.nodes, fault.others):
            if nodes and nodes[0] < wiring.chips and nodes[0] not in chips:
                raise InputError(
                    f"--fault {quote(fault.text)}: this job does not use chip {nodes[0]}."
                )


def _parse(text: str, wiring: Wiring, latest_ps: int) -> Fault:
    what, timed, when = text.partition("@")
    kind, _, value = (part.strip() for part in what.partition("="))
    if kind not in _EXAMPLES:
        close = get_close_matches(kind[:40].lower(), _EXAMPLES, 1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"there is no such fault. {hint}There are {', '.join(_EXAMPLES)}.")
    words = [word.strip() for word in value.split(":")]
    if len(words) != _EXAMPLES[kind].count(":") + 1 or not all(words):
        raise InputError(f"write it like {kind}={_EXAMPLES[kind]}.")
    fault = Fault(text, *_period(when, latest_ps)) if timed else Fault(text)
    if kind.startswith("link-"):
        fault = _on_link(fault, words[0], words[1], wiring)
    elif kind != "loss":
        nodes = wiring.nodes_named(words[0])
        on_switch = kind == "switch-down"
        if (nodes[0] >= wiring.chips) != on_switch:
            sort = "switch" if on_switch else "chip"
            raise InputError(f"{words[0]} is not a {sort}. {wiring.naming()}")
        fault = replace(fault, nodes=nodes, chip=None if on_switch else nodes[0])
    match kind:
        case "loss" | "link-loss":
            return replace(fault, loss=int(_share(words[-1], 0, "a probability") * CERTAIN))
        case "link-delay":
            return replace(fault, delay_ps=_time(words[-1]))
        case "slow-chip":
            return replace(fault, pace_ppm=round(_share(words[-1], _SLOWEST, "a speed") * PPM))
    return replace(fault, loss=CERTAIN, down=True)


def _on_link(fault: Fault, first: str, second: str, wiring: Wiring) -> Fault:
    name, numbered, number = second.partition(".")
    nodes, others = wiring.nodes_named(first), wiring.nodes_named(name)
    count = max(wiring.links(a, b) for a in nodes for b in others)
    if not count:
        raise InputError(f"no link joins {first} and {name}. {wiring.naming()}")
    if numbered and not (number.isdecimal() and len(number) < 9 and int(number) < count):
        raise InputError(f"the links from {first} to {name} are numbered 0 to {count - 1}.")
    return replace(fault, nodes=nodes, others=others, link=int(number) if numbered else None)


def _period(text: str, latest_ps: int) -> tuple[int, int]:
    start, ends, end = text.partition("..")
    start_ps, end_ps = _time(start, latest_ps), _time(end, latest_ps) if ends else NEVER_PS
    if end_ps <= start_ps:
        raise InputError("it must end after it starts.")
    return start_ps, end_ps


def _time(text: str, most_ps: int = _LONGEST_PS) -> int:
    time_ps = parse_quantity(text, TIME)
    if time_ps > most_ps:
        raise InputError(f"a time is from 0 to {most_ps // PS_PER_S} s, not {quote(text)}.")
    return time_ps


def _share(text: str, least: float, what: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not least <= share <= 1:
        raise InputError(f"{what} is from {least} to 1, not {quote(text)}.")
    return share
