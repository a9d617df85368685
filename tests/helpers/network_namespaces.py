"""Several machines on this one: namespaces that share only a private bridge and read-only software.

Nothing here has a name outside its namespaces, and each lasts only while this process holds its
standard input open. So nothing is left behind, even if this process is killed.
"""

import itertools
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tests.helpers.paths import ROOT

CHECKOUT = ROOT
HOME = "/home/operator"
WORK = f"{HOME}/work"
HANG_S = 180

# With the file that `start_ray` writes, these keep Ray from contacting outside addresses.
_RAY_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
}
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_SOFTWARE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives")

# The first process of a host: its name, then the folders that it may read.
_BOOT = f"""
hostname "$1"; shift
mount -t tmpfs -o mode=755 root /run
cd /run
mkdir -p .{WORK} etc proc sys old dev/pts
mkdir -m 1777 tmp dev/shm
for folder; do mkdir -p ".$folder"; mount --bind -o ro "$folder" ".$folder"; done
for device in null zero random urandom tty; do
    touch dev/$device; mount --bind /dev/$device dev/$device
done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
cp /etc/ld.so.cache etc
pivot_root . old
umount --lazy /old
ip link set lo up
echo ready
# The shell stays, to collect orphans.
cat; exit
"""

_AWAIT_ONE_NODE = """
import ray, sys, time
ray.init(sys.argv[1])
while sum(node["Alive"] and node["NodeManagerAddress"] == sys.argv[2] for node in ray.nodes()) != 1:
    time.sleep(0.2)
"""


def obstacle(*more_tools: str) -> str | None:
    """Why hosts cannot be built here, if they cannot."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "needs root on Linux, to make namespaces"
    tools = ("ip", "unshare", "nsenter", "pivot_root", "hostname", *more_tools)
    if missing := [tool for tool in tools if not shutil.which(tool, path=_SYSTEM_PATH)]:
        return f"needs {', '.join(missing)}"
    trial = "ip link add type bridge && ip link add type veth && mount -t tmpfs trial /run"
    probe = subprocess.run(
        ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", trial],
        env={"PATH": _SYSTEM_PATH},
        capture_output=True,
        text=True,
        check=False,
    )
    return f"cannot make namespaces: {probe.stderr.strip()}" if probe.returncode else None


def wait_until(condition: Callable[[], Any], awaited: str, limit_s: float = HANG_S) -> Any:
    deadline = time.monotonic() + limit_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {limit_s} s for {awaited}"
        time.sleep(0.05)
    return found


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    pid: int
    """Of its first process, as seen from outside."""
    switch_pid: int

    def path(self, inside: str) -> Path:
        return Path(f"/proc/{self.pid}/root{inside}")

    def write(self, inside: str, text: str) -> None:
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        self.path(inside).chmod(0o600)

    def start(self, *command: str) -> subprocess.Popen[str]:
        own = {
            "HOME": HOME,
            "LANG": "C.UTF-8",
            "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "PYTHONPATH": "/opt/checkout",
        }
        enter = ("nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", "--uts", "--ipc")
        return subprocess.Popen(
            [*enter, "env", f"--chdir={WORK}", *command],
            env=own | _RAY_SETTINGS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command: str, limit_s: float = HANG_S) -> str:
        """The output of a command that must succeed."""
        process = self.start(*command)
        output, errors = process.communicate(timeout=limit_s)
        assert process.returncode == 0, f"{self.name}: {' '.join(command)}\n{output}{errors}"
        return output

    def command_lines(self) -> list[str]:
        lines = []
        for process in self.path("/proc").glob("[0-9]*"):
            try:
                lines.append((process / "cmdline").read_text().replace("\0", " ").strip())
            except (FileNotFoundError, ProcessLookupError):
                continue
        return lines

    def sent_bytes(self, peer: "Host") -> int:
        return int(self.path(f"/sys/class/net/{peer.name}/statistics/tx_bytes").read_text())

    def set_link(self, state: str) -> None:
        """Pull the host's cables from the switch ("down"), or put them back ("up")."""
        _ip(self.switch_pid, f"link set group {self.pid} {state}")


@contextmanager
def hosts(*names: str) -> Iterator[tuple[Host, ...]]:
    """Bare hosts with no route out. Their names have at most seven letters."""
    software = [
        folder
        for folder in dict.fromkeys((*_SOFTWARE, sys.base_prefix, sys.prefix))
        if Path(folder).is_dir()
    ]
    with ExitStack() as stack:
        switch_pid = stack.enter_context(_namespaces("echo ready; cat"))
        _ip(switch_pid, "link add switch up type bridge")
        built = []
        for number, name in enumerate(names, 1):
            pid = stack.enter_context(_namespaces(_BOOT, name, *software))
            # The addresses are reserved for documentation.
            built.append(Host(name, f"192.0.2.{number}", pid, switch_pid))
        table = "".join(f"{host.address} {host.name}\n" for host in built)
        for host in built:
            host.write("/etc/hosts", f"127.0.0.1 localhost\n{table}")
            host.write("/etc/nsswitch.conf", "hosts: files\n")
            host.write("/etc/passwd", f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:1:1::/:/bin/false\n")
            host.write("/etc/group", "root:*:0:\n")
            _ip(host.pid, f"address add {host.address}/32 dev lo")
        for host, peer in itertools.permutations(built, 2):
            _connect(host, peer)
        yield tuple(built)


def install_checkout(host: Host) -> None:
    """Give a host its own copy of the package, as it is compiled here, and none of the tests."""
    for folder in ("maiaray", "topology", "workloads"):
        shutil.copytree(CHECKOUT / folder, host.path(f"/opt/checkout/{folder}"))


def start_ray(head: Host, *workers: Host) -> str:
    """Start a cluster whose head has no CPUs, and give its address."""
    token = secrets.token_hex(32)
    for host in (head, *workers):
        host.write(f"{HOME}/.ray/auth_token", token)
        # Without this file, Ray asks cloud metadata addresses who hosts it.
        host.write(f"{HOME}/ray_bootstrap_config.yaml", "{}\n")
    _start_node(head, "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")
    for worker in workers:
        _join_ray(worker, head)
    return f"{head.address}:6379"


def rejoin_ray(worker: Host, head: Host) -> None:
    """Bring a lost host back as a new node, and wait for the head to give up on the old one."""
    worker.set_link("up")
    worker.run("ray", "stop", "--force")  # It kills by name, but sees only this host's processes.
    _join_ray(worker, head)
    head.run("python", "-c", _AWAIT_ONE_NODE, f"{head.address}:6379", worker.address)


def _join_ray(worker: Host, head: Host) -> None:
    _start_node(worker, f"--address={head.address}:6379", "--num-cpus=2")


def _start_node(host: Host, *options: str) -> None:
    usual = (f"--node-ip-address={host.address}", f"--object-store-memory={256 * 2**20}")
    host.run("ray", "start", *usual, *options)


@contextmanager
def _namespaces(script: str, *arguments: str) -> Iterator[int]:
    """Gives the id of their first process. When that ends, Linux kills every other in them."""
    kinds = ("--net", "--pid", "--mount", "--uts", "--ipc")
    with subprocess.Popen(
        ["unshare", *kinds, "--kill-child", "bash", "-ec", script, "boot", *arguments],
        env={"PATH": _SYSTEM_PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as keeper:
        assert keeper.stdout.readline() == "ready\n", "the namespaces were not set up"
        (first,) = psutil.Process(keeper.pid).children()
        yield first.pid


def _connect(host: Host, peer: Host) -> None:
    """An interface for each peer, so that its counters tell the pairs of hosts apart."""
    port = f"{host.name}-{peer.name}"
    _ip(
        host.switch_pid,
        f"link add {port} type veth peer {peer.name} address {_mac(host, peer)} netns {host.pid}",
        f"link set {port} master switch group {host.pid} up",
    )
    _ip(
        host.pid,
        f"link set {peer.name} up",
        f"route add {peer.address} dev {peer.name} src {host.address}",
        # With no ARP to fail, a lost host is met by silence, and not by "no route to host".
        f"neighbour add {peer.address} dev {peer.name} lladdr {_mac(peer, host)}",
    )


def _mac(host: Host, peer: Host) -> str:
    return "02:00:00:00:" + ":".join(
        f"{int(end.address.split('.')[3]):02x}" for end in (host, peer)
    )


def _ip(pid: int, *commands: str) -> None:
    subprocess.run(
        ["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"],
        env={"PATH": _SYSTEM_PATH},
        input="\n".join(commands) + "\n",
        text=True,
        check=True,
    )
