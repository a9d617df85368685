"""Whatever a parser is given, it gives a sound result or a short `InputError`."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from maiaray.api.setup.network import choose_chips
from maiaray.emulator.fabric.faults import CERTAIN, parse_faults
from maiaray.errors import InputError
from maiaray.models.loading.config import read_config
from maiaray.models.parallel.layout import parse_pool
from maiaray.replays.reader import read_workload
from maiaray.replays.workload import LATEST_PS, MOST_BYTES
from maiaray.systems import load_system
from maiaray.systems.wiring import Wiring
from tests.helpers import chakra_writer as kit
from tests.helpers.small_setups import TINY

SYSTEM = load_system()
WIRING = Wiring(SYSTEM)
CONFIG = read_config(TINY / "config.json")
PIECES = st.text(max_size=2) | st.sampled_from(
    [*' ,;\t\n"#-.:=@%[]{}*&0\x1c\u00b2\u0663', "->", "..", "nan", "1e99", "1,000", "9" * 5000]
)


@st.composite
def damaged(draw, *samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(PIECES) + text[at + draw(st.integers(0, 3)) :]
    return text


def attempt(parse, *arguments):
    try:
        return parse(*arguments)
    except InputError as error:
        message = str(error)
    assert 0 < len(message) < 1000
    return None


def saved(name, text):
    Path(name).write_bytes(text.encode())
    return Path(name)


def require_sound(workload):
    for rank, nodes in workload.nodes.items() if workload else ():
        for node in nodes:
            assert 0 <= node.size_bytes <= MOST_BYTES
            assert 0 <= node.start_ps <= LATEST_PS
            assert {rank, node.peer} - {0} <= workload.nodes.keys()


@given(damaged("loss=1%@1us..2ms", "link-delay=0:1.2:10ms", "switch-down=rack0", "slow-chip=3:.5"))
def test_faults(text):
    for fault in attempt(parse_faults, text, WIRING) or ():
        assert 0 <= fault.start_ps < fault.end_ps
        assert 0 <= fault.loss <= CERTAIN


@given(damaged("tp=2,pp=2,first-chip=48", "replicas=2; system=maia300"))
@example("tp=" + "9" * 5000)
@example("first-chip=" + "9" * 5000)
def test_pools(text):
    layout = attempt(lambda: parse_pool("--decode", text).checked(CONFIG, "{}={}"))
    assert layout is None or layout.chips >= 1


@given(damaged("0-3,48", "[1, 5 - 9]", "96"))
@example("96\x1c")
@example("0-999999999")
def test_chips(text):
    chips = attempt(choose_chips, text, SYSTEM) or ()
    assert len(set(chips)) == len(chips)
    assert all(0 <= chip < WIRING.chips for chip in chips)


@given(
    damaged(
        "id,source,target,size,start_us,after\na,0,4,4KiB,10.5,\nb,4,0,1e6,0,a\n",
        "sep=;\nSRC;DST;Size (KiB);Start\n0;4;1.048.576;1,5us\n",
    )
)
def test_tables_of_flows(text):
    require_sound(attempt(read_workload, saved("flows.csv", text)))


@given(
    damaged(
        "Nodes 4\nConnections 2\n0->1 start 5 size 9 recv_done_trigger 1\n"
        "1->2 trigger 1 size 8 prio 3\ntrigger id 1 barrier count 1\n"
    )
)
def test_htsim_matrices(text):
    require_sound(attempt(read_workload, saved("matrix.cm", text)))


@given(damaged("format: 1\nextends: maia200\nhbm: {latency: &a 1us, far_latency: *a}\n"))
def test_system_files(text):
    system = attempt(load_system, saved("system.yaml", text))
    assert system is None or 0 <= system.hbm.latency_ps <= 10**12


def exchange(operation, attributes):
    """Two ranks, whose nodes have these attributes in place of their own."""
    sound = {"comm_type": 0, "comm_size": 8, "comm_src": 0, "comm_dst": 1}
    kinds = (kit.SEND, kit.RECEIVE) if operation == kit.SEND else (operation, operation)
    return kit.write_trace(Path("t"), [[kit.node(1, k, **sound | attributes)] for k in kinds])


@given(
    st.integers(0, 8),
    st.dictionaries(
        st.sampled_from(
            [
                *("is_cpu_op", "num_ops", "tensor_size", "pg_name", "involved_dim"),
                *("comm_type", "comm_size", "comm_src", "comm_dst", "comm_tag"),
            ]
        ),
        st.integers(-1, 2**63 - 1) | st.floats() | st.text() | st.lists(st.booleans()),
        max_size=3,
    ),
)
def test_chakra_attributes_of_any_type(operation, attributes):
    require_sound(attempt(read_workload, exchange(operation, attributes)))


@pytest.mark.parametrize(
    ("operation", "name", "value"),
    [(kit.COLLECTIVE, "involved_dim", 1), (kit.SEND, "comm_tag", [True])],
)
def test_a_chakra_attribute_of_the_wrong_type_is_named(operation, name, value):
    with pytest.raises(InputError, match=rf"trace\.0\.et, node 1 .*`{name}` is"):
        read_workload(exchange(operation, {name: value}))
