"""A module on Ray actors of other machines, which are namespaces of this one."""

import json

import pytest

from tests.helpers.network_namespaces import WORK, hosts, install_checkout, obstacle, start_ray

DRIVER = """
import json, sys, torch, maiaray

maiaray.torch.register(torch.ops.aten.relu)(lambda ops, x: ops.map(lambda v: v.maximum(0), x))
module = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 8), torch.nn.ReLU())
x, found = torch.randn(4, 16), []
for where in ({}, {"address": sys.argv[1], "actors": 2}):
    plan = {"0": "colwise", "1": "rowwise"}
    compiled = maiaray.torch.compile(module, x, chips=2, plan=plan, **where)
    found.append([compiled(x).tolist(), compiled.last_run.digest])
print(json.dumps([*found, [actor.node for actor in compiled.last_run.actors]]))
"""


def test_other_machines_give_the_same_bits_and_times():
    if reason := obstacle():
        pytest.skip(reason)
    with hosts("head", "one", "two") as (head, *workers):
        for host in (head, *workers):
            install_checkout(host)
        head.write(f"{WORK}/driver.py", DRIVER)
        here, there, nodes = json.loads(head.run("python", "driver.py", start_ray(head, *workers)))
        assert len(nodes) == 2
        assert set(nodes) <= {worker.address for worker in workers}
    assert there == here
