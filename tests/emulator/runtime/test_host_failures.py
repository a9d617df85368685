"""Whole commands whose host fails them. Each test also checks that no process is left."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import maiaray
from tests.helpers.run_results import TABLES, read_json, read_rows, read_table
from tests.helpers.small_setups import SMALL_CHIP, TINY
from tests.helpers.subprocesses import HANG_S, running, wait_until

pytestmark = pytest.mark.slow

TOKENS = 60
GENERATE = [
    *("generate", str(TINY), "--prompt-tokens", "1,2,3", "--max-new-tokens", str(TOKENS)),
    *("--force-tokens", "1," * TOKENS, "--tp", "4", "--json"),
    *(f"--set={each}" for each in SMALL_CHIP),
]
MAIARAY = (sys.executable, "-P", "-m", "maiaray")


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    options = {"prompt_tokens": [1, 2, 3], "force_tokens": [1] * TOKENS, "max_new_tokens": TOKENS}
    out = tmp_path_factory.mktemp("run")
    return maiaray.generate(
        TINY, tp=4, overrides=SMALL_CHIP, actors="none", out=out, **options
    ).digest


@contextmanager
def user():
    with running("") as program:
        program.finish()
        yield program


def command(program, *arguments):
    process = program.start(*MAIARAY, *arguments)
    output, _ = process.communicate(timeout=HANG_S)
    return process.returncode, output


def under_way(program, out, *arguments):
    process = program.start(*MAIARAY, *GENERATE, "--out", out, *arguments)
    table = program.work / out / "operations.arrow"
    wait_until(
        lambda: process.poll() is not None or (table.exists() and table.stat().st_size > 2e4)
    )
    assert process.poll() is None, process.communicate()
    return process


def chip_actors(program):
    return [each for each in program.processes() if "ChipActor" in "".join(each.cmdline()[:1])]


def last_json(output):
    return json.loads(output.splitlines()[-1])


def assert_partial_and_readable(folder):
    assert read_json(folder / "run.json")["status"] == "partial"
    assert all(read_table(folder, name).validate(full=True) is None for name in TABLES)
    assert read_rows(folder, "operations")


def test_a_killed_actor_ends_the_command_and_is_named():
    with user() as program:
        process = under_way(program, "run", "--actors", "2")
        chip_actors(program)[0].kill()
        output, _ = process.communicate(timeout=HANG_S)
        assert process.returncode == 3
        assert "actor of chip 0, 1 failed" in output or "actor of chip 2, 3 failed" in output
        assert_partial_and_readable(program.work / "run")
        assert program.leftovers() == []


def test_a_retry_gives_the_same_digest_and_keeps_the_failed_run(digest):
    with user() as program:
        process = under_way(program, "run", "--actors", "2", "--retries", "1")
        chip_actors(program)[1].kill()
        output, _ = process.communicate(timeout=HANG_S)
        assert (process.returncode, last_json(output)["digest"]) == (0, digest)
        assert "retry 1 of 1" in output
        assert read_json(program.work / "run/run.json")["status"] == "complete"
        assert_partial_and_readable(program.work / "run/attempt-1")
        assert program.leftovers() == []


def test_a_killed_driver_leaves_no_actors():
    with user() as program:
        process = under_way(program, "run", "--actors", "2")
        process.kill()
        process.communicate()
        wait_until(lambda: not program.leftovers())
        assert maiaray.report(program.work / "run").partial


def test_two_commands_run_at_once_but_not_into_one_folder(digest):
    with user() as program:
        runs = [program.start(*MAIARAY, *GENERATE, "--actors=2", "--out", out) for out in "aab"]
        outputs = [each.communicate(timeout=HANG_S)[0] for each in runs]
        assert sorted(each.returncode for each in runs) == [0, 0, 2]
        for process, output in zip(runs, outputs, strict=True):
            assert "never overwrites" in output if process.returncode else digest in output
        assert program.leftovers() == []


@pytest.mark.parametrize("room", ["1400k", "2050k"])
def test_a_full_disk_leaves_a_readable_partial_trace(room):
    private = ("unshare", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    script = f'mount -t tmpfs -o size={room} none disk && "$@"; s=$?; cp -r disk/run .; exit $s'
    with user() as program:
        (program.work / "disk").mkdir()
        flags = ("--actors=2", "--detail=instructions", "--out=disk/run")
        process = program.start(*private, "sh", "-c", script, "sh", *MAIARAY, *GENERATE, *flags)
        output, _ = process.communicate(timeout=HANG_S)
        assert (process.returncode, "No space left" in output) == (3, True), output
        assert_partial_and_readable(program.work / "run")
        assert program.leftovers() == []


def test_pods_outlive_their_drivers_until_they_are_brought_down(digest):
    with user() as program:
        pids = {}
        for name in ("first", "second"):
            status, output = command(program, "pod", "up", name, "--actors", "2", "--json")
            assert status == 0, output
            pids[name] = {each["pid"] for each in last_json(output)["actors"]}
        assert command(program, "pod", "up", "first")[0] == 2

        process = under_way(program, "killed", "--pod", "first")
        os.kill(process.pid, signal.SIGSTOP)
        assert "first: busy" in command(program, "pod", "status")[1]
        status, output = command(program, *GENERATE, "--pod", "first")
        assert (status, "busy" in output) == (2, True)
        process.kill()
        process.communicate()
        assert command(program, "pod", "down", "second")[0] == 0
        wait_until(lambda: "first: idle" in command(program, "pod", "status")[1])

        result = last_json(command(program, *GENERATE, "--pod", "first")[1])
        assert result["digest"] == digest
        assert {each["pid"] for each in result["actors"]} == pids["first"]
        assert command(program, "pod", "down", "first")[0] == 0
        assert command(program, "pod", "status") == (0, "No pod is up.\n")
        assert [*program.processes(), *program.temp.iterdir()] == []


def test_a_ray_head_that_dies_ends_the_command():
    with user() as program:
        process = under_way(program, "run", "--actors", "2")
        (victim,) = (each for each in program.processes() if each.name() == "gcs_server")
        victim.kill()
        output, _ = process.communicate(timeout=HANG_S)
        assert (process.returncode, "head stopped answering" in output) == (3, True), output
        assert_partial_and_readable(program.work / "run")
        assert program.leftovers() == []
