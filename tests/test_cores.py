"""Actors that outnumber the cores are scheduled as batch work, and only while they run."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from maiaray.runtime.cores import core_for_each, waiting_its_turn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's scheduling policies")


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def policies(crowded):
    """Its own and a new thread's inside, then its own afterwards."""
    with waiting_its_turn(crowded):
        inside = os.sched_getscheduler(0), in_a_thread(os.sched_getscheduler, 0)
    return (*inside, os.sched_getscheduler(0))


@pytest.fixture(autouse=True)
def ordinary_policy():
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the tests were started under another policy")


def test_only_more_actors_than_cores_are_crowded(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    assert [core_for_each(actors) for actors in (1, 4, 5)] == [True, True, False]


def test_a_crowded_actor_and_its_threads_wait_their_turn():
    assert policies(True) == (os.SCHED_BATCH, os.SCHED_BATCH, os.SCHED_OTHER)
    assert policies(False) == (os.SCHED_OTHER,) * 3


def test_a_policy_that_the_user_chose_stays():
    def idle():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return policies(True)

    assert in_a_thread(idle) == (os.SCHED_IDLE,) * 3


def test_a_sandbox_that_refuses_the_policy_stops_nothing(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    assert policies(True) == (os.SCHED_OTHER,) * 3
