"""Which process each chip runs in, and on which machine."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from maiaray.emulator.runtime.cores import usable_cores, usable_memory_bytes
from maiaray.errors import InputError
from maiaray.systems.units import format_bytes
from maiaray.systems.wiring import Wiring

_ACTOR_BYTES = 100_000_000
"""What an actor takes before it holds any tensor."""
_AUTO_BYTES = 4 * _ACTOR_BYTES
"""`auto` leaves most of the memory for tensors."""
_FEW_CHIPS = 8
"""Up to these, `auto` gives each chip an actor. More actors than cores slow every round."""


@dataclass(frozen=True)
class Machine:
    node: str
    """Ray's id for it."""
    address: str
    cores: float
    memory_bytes: int
    actors: int | None = None
    """How many there are, if a pod has started them already."""


def this_machine() -> Machine:
    return Machine("", "127.0.0.1", usable_cores(), usable_memory_bytes(free=False))


@dataclass(frozen=True)
class Actor:
    pid: int
    node: str
    chips: tuple[int, ...]


@dataclass(frozen=True)
class ActorPlacement:
    owners: tuple[int, ...]
    """Each rank's partition."""
    hosts: tuple[Machine, ...]
    """Each partition's machine."""


def count_actors(
    choice: int | str, chips: int, values: bool, machines: Sequence[Machine] = ()
) -> int:
    """How many actors `--actors` asks for, here or on `machines`; 0 means the calling process."""
    text = str(choice).strip().lower()
    if text == "auto" and not machines:
        if not values:
            return 0
        cores = usable_cores()
        # With one core, a single actor would only add Ray to the work of this process.
        wanted = chips if chips <= _FEW_CHIPS else min(chips, cores) * (cores > 1)
        return min(wanted, int(usable_memory_bytes(free=True) // _AUTO_BYTES))
    if text == "auto":
        return min(chips, sum(_suitable(each, chips, values) for each in machines))
    if text in ("per-chip", "none"):
        return chips if text == "per-chip" else 0
    if text.isdecimal() and len(text) < 10 and int(text) > 0:
        return min(int(text), chips)
    raise InputError(f"--actors takes auto, per-chip, none or a number from 1, not {choice!r}.")


def _suitable(machine: Machine, chips: int, values: bool) -> int:
    affordable = machine.actors or machine.memory_bytes // _AUTO_BYTES
    one_each = chips <= _FEW_CHIPS and (values or machine.actors)
    return max(1, affordable if one_each else min(affordable, int(machine.cores)))


def assign_owners(chips: Sequence[int], actors: int, wiring: Wiring) -> tuple[int, ...]:
    """Each rank's partition: runs of whole racks or else trays, if there are enough of those."""
    actors = max(actors, 1)
    for size in (wiring.rack_chips, wiring.tray_chips, 1):
        groups = sorted({chip // size for chip in chips})
        if len(groups) >= actors:
            break
    owners = {group: place * actors // len(groups) for place, group in enumerate(groups)}
    return tuple(owners[chip // size] for chip in chips)


def place(
    needs: dict[int, int], actors: int, machines: Sequence[Machine], wiring: Wiring
) -> ActorPlacement:
    """`needs` has the bytes of each chip, by its number and in the order of the ranks."""
    if 0 < (started := sum(each.actors or 0 for each in machines)) < actors:
        raise InputError(
            f"The pod has {started} actors, not {actors}. Use --actors {started} or fewer, "
            "or bring up a larger pod."
        )
    if placement := _pack(needs, actors, machines, wiring):
        return placement
    fits = bisect_left(range(1, actors), True, key=lambda n: not _pack(needs, n, machines, wiring))
    rooms = ", ".join(f"{each.address} has {format_bytes(each.memory_bytes)}" for each in machines)
    advice = "No packing fits: add memory or machines, or run without values."
    if fits:
        advice = f"--actors {fits} would fit, at about {-(-len(needs) // fits)} chips each."
    raise InputError(
        f"The pod does not fit: its chips need {format_bytes(sum(needs.values()))} and its "
        f"{actors:,} actors {format_bytes(actors * _ACTOR_BYTES)}, but {rooms}. {advice}"
    )


def spread(actors: int, machines: Sequence[Machine]) -> list[Machine]:
    """Machines for actors that have no chips yet."""
    counts = dict.fromkeys(machines, 0)
    room = sum(each.memory_bytes // _ACTOR_BYTES for each in machines)
    if actors > room:
        raise InputError(f"The pod does not fit: there is memory for --actors {room} at most.")
    for _ in range(actors):
        roomy = [
            each for each, count in counts.items() if count < each.memory_bytes // _ACTOR_BYTES
        ]
        counts[min(roomy, key=lambda each: (counts[each] / each.cores, -each.cores))] += 1
    return [machine for machine, count in counts.items() for _ in range(count)]


def _pack(
    needs: dict[int, int], actors: int, machines: Sequence[Machine], wiring: Wiring
) -> ActorPlacement | None:
    """Whole racks if each machine can have one, or else trays. Only memory splits a tray."""
    racks = len({chip // wiring.rack_chips for chip in needs})
    sizes = [*[wiring.rack_chips] * (racks >= min(len(machines), actors)), wiring.tray_chips, 1]
    strongest = sorted(machines, key=lambda each: (-each.cores, -each.memory_bytes))[:actors]
    roomiest = sorted(machines, key=lambda each: -each.memory_bytes)[:actors]
    for size in sizes:
        for chosen in (strongest, roomiest):
            shares = _share_out(needs, size, actors * _ACTOR_BYTES // len(needs), chosen)
            if shares and (counts := _count_by_machine(shares, needs, actors)):
                owners: dict[int, int] = {}
                hosts: list[Machine] = []
                for machine, chips in sorted(shares.items(), key=lambda item: min(item[1])):
                    own = assign_owners(chips, counts[machine], wiring)
                    owners |= {chip: len(hosts) + n for chip, n in zip(chips, own, strict=True)}
                    hosts += [machine] * counts[machine]
                return ActorPlacement(tuple(owners[chip] for chip in needs), tuple(hosts))
    return None


def _share_out(
    needs: dict[int, int], size: int, overhead_bytes: int, machines: Sequence[Machine]
) -> dict[Machine, list[int]] | None:
    """Each group of `size` goes where it leaves the fewest chips to a core, if there is room."""
    groups = defaultdict(list)
    for chip in sorted(needs):
        groups[chip // size].append(chip)
    alike = defaultdict(list)
    for chips in groups.values():
        alike[sum(needs[chip] + overhead_bytes for chip in chips), len(chips)].append(chips)
    free, load = [each.memory_bytes for each in machines], [0] * len(machines)
    shares: dict[Machine, list[int]] = defaultdict(list)
    for (need_bytes, count), members in sorted(alike.items(), reverse=True):
        hosts = []
        for _ in members:
            roomy = [n for n in range(len(machines)) if free[n] >= need_bytes]
            if not roomy:
                return None
            hosts.append(min(roomy, key=lambda n: (load[n] + count) / machines[n].cores))
            free[hosts[-1]] -= need_bytes
            load[hosts[-1]] += count
        # Sorted, so that each machine's groups are neighbours.
        for host, chips in zip(sorted(hosts), members, strict=True):
            shares[machines[host]] += chips
    return shares


def _count_by_machine(
    shares: dict[Machine, list[int]], needs: dict[int, int], actors: int
) -> Counter[Machine] | None:
    """Actors in proportion to chips. A pod's may go unused where a machine has few chips."""
    most = {}
    for machine, chips in shares.items():
        room = (machine.memory_bytes - sum(needs[chip] for chip in chips)) // _ACTOR_BYTES
        most[machine] = min(len(chips), room, machine.actors or room)
    if min(most.values()) < 1:
        return None
    counts = Counter(shares.keys())
    for _ in range(actors - len(shares)):
        open_to = [each for each in shares if counts[each] < most[each]]
        if not open_to:
            return counts if all(each.actors for each in shares) else None
        counts[min(open_to, key=lambda each: counts[each] / len(shares[each]))] += 1
    return counts
