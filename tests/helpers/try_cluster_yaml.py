"""Run `python -m tests.helpers.try_cluster_yaml [WHEELS]` as root, with sshd and rsync.

A laptop runs `ray up` on three bare hosts, then a generation by `ray exec` and by `ray job submit`,
then `ray down`. All four are namespaces with no route out, so their pip is set to a folder of
wheels: WHEELS, or else one that is downloaded first. It takes minutes, since the head compiles.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib

import yaml

from tests.helpers.network_namespaces import CHECKOUT, HOME, WORK, Host, hosts, obstacle, wait_until

SETUP_LIMIT_S = 1200
KEY = f"{HOME}/.ssh/maiaray_cluster"
GENERATE = shlex.split(
    "maiaray generate maiaray-source/tests/fixtures/qwen3 --prompt-tokens 1,2,3 --max-new-tokens 4"
    " --prefill tp=2 --decode tp=2,first-chip=4 --json"
)


def download_wheels(folder: str) -> None:
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needed = (
        *declared["build-system"]["requires"],
        *declared["project"]["dependencies"],
        *declared["project"]["optional-dependencies"]["cluster"],
    )
    pip = (sys.executable, "-m", "pip")
    subprocess.run([*pip, "wheel", "--quiet", "--wheel-dir", folder, *needed], check=True)


def prepare_server(server: Host, public_key: str, wheels: str) -> None:
    """What a machine has before `ray up`: sshd, our key, Python and a source of packages."""
    shutil.copytree(wheels, server.path("/opt/wheels"))
    server.write("/etc/pip.conf", "[global]\nno-index = true\nfind-links = /opt/wheels\n")
    server.write("/etc/profile", f"export PATH={sys.base_prefix}/bin:/usr/bin:/bin\n")
    server.write(f"{HOME}/.bashrc", "")
    server.write(f"{HOME}/.ssh/authorized_keys", public_key)
    server.write("/etc/ssh/sshd_config", "PasswordAuthentication no\n")
    server.path("/run/sshd").mkdir(parents=True)
    server.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/etc/ssh/ssh_host_ed25519_key")
    server.run("/usr/sbin/sshd")


def prepare_laptop(laptop: Host, head: Host, workers: list[Host]) -> str:
    """Copy the checkout, fill in its cluster.yaml, and give the public half of a new key."""
    unwanted = shutil.ignore_patterns(".git", ".venv", "runs")
    shutil.copytree(CHECKOUT, laptop.path(WORK), ignore=unwanted, dirs_exist_ok=True)
    cluster = yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())
    cluster["provider"] |= {"head_ip": head.address, "worker_ips": [w.address for w in workers]}
    cluster["auth"] |= {"ssh_user": "root", "ssh_private_key": KEY}
    laptop.write(f"{WORK}/cluster.yaml", yaml.safe_dump(cluster))
    laptop.path(KEY).parent.mkdir()
    laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY)
    return laptop.path(f"{KEY}.pub").read_text()


def on_head(laptop: Host, *command: str) -> str:
    return laptop.run("ray", "exec", "cluster.yaml", shlex.join(command))


def result_in(output: str) -> dict:
    """Ray prints lines of its own around the command's."""
    return json.JSONDecoder().raw_decode(output, output.index('{"text"'))[0]


def runs_ray(host: Host) -> bool:
    return any("raylet/raylet" in line for line in host.command_lines())


def bring_up(laptop: Host, workers: list[Host]) -> None:
    laptop.run("ray", "up", "--yes", "cluster.yaml", limit_s=SETUP_LIMIT_S)
    report("`ray up` has returned")
    wait_until(lambda: all(map(runs_ray, workers)), "the workers", SETUP_LIMIT_S)
    report("the head has started the workers")


def compare_generations(laptop: Host, workers: list[Host]) -> None:
    expected = result_in(on_head(laptop, *GENERATE, "--actors", "none"))
    report(f"in one process: tokens {expected['tokens']}, digest {expected['digest']}")
    for way, prefix in {"ray exec": (), "ray job submit": ("ray", "job", "submit", "--")}.items():
        result = result_in(on_head(laptop, *prefix, *GENERATE, "--address", "auto"))
        report(f"{way}: tokens {result['tokens']}, digest {result['digest']}, {result['actors']}")
        assert (result["tokens"], result["digest"]) == (expected["tokens"], expected["digest"])
        assert {actor["node"] for actor in result["actors"]} == {w.address for w in workers}


def take_down(laptop: Host, servers: list[Host]) -> None:
    laptop.run("ray", "down", "--yes", "cluster.yaml")
    report("`ray down` has returned")
    wait_until(lambda: not any(map(runs_ray, servers)), "Ray to end on every host")
    report("Ray has ended on every host")


def report(news: str) -> None:
    print(time.strftime("%H:%M:%S"), news, flush=True)


def main(wheels: str) -> None:
    with hosts("laptop", "head", "one", "two") as (laptop, head, *workers):
        public_key = prepare_laptop(laptop, head, workers)
        for server in (head, *workers):
            prepare_server(server, public_key, wheels)
        report("the hosts are built")
        bring_up(laptop, workers)
        compare_generations(laptop, workers)
        take_down(laptop, [head, *workers])


if __name__ == "__main__":
    if reason := obstacle("sshd", "ssh", "ssh-keygen", "rsync", "cc"):
        sys.exit(f"This script {reason}.")
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as downloads:
            download_wheels(downloads)
            main(downloads)
