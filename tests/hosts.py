"""Two hosts on one machine: network namespaces, joined only to each other."""

import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.one_launch import ROOT
from tests.processes import BIN, RUN

ADDRESSES = ("10.0.0.1", "10.0.0.2")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@dataclass
class Host:
    number: int
    namespace: str

    def command(self, door, *flags, slots=(2, 2), before=":"):
        """`before` is shell code that sees this host's own mounts and name."""
        hostfile = f"hostfile-{self.number}"
        lines = (f"{address} slots={count}\n" for address, count in zip(ADDRESSES, slots, strict=True))
        Path(hostfile).write_text("".join(lines))
        start = {
            "torchrun": ["--nnodes", 2, "--nproc-per-node", slots[self.number]],
            "deepspeed": ["--hostfile", hostfile, "--no_ssh"],
        }[door]
        start += ["--node_rank", self.number, "--master_addr", ADDRESSES[0], ROOT / "launch/train.py"]
        inside = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "env", "GLOO_SOCKET_IFNAME=link"]
        inside += ["sh", "-c", f'hostname host{self.number} && {before} && exec "$@"', "sh"]
        return [str(part) for part in (*inside, BIN / door, *start, "--output-dir", RUN.path, *flags)]

    def unplug(self):
        """From here on the other host hears nothing, not even that its connections are closed."""
        ip("-n", self.namespace, "address", "flush", "dev", "link")


@contextmanager
def two_hosts():
    hosts, made = [Host(number, f"ds-finetune-{os.getpid()}-{number}") for number in range(2)], []
    try:
        try:
            for host in hosts:
                ip("netns", "add", host.namespace)
                made.append(host.namespace)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need root and iproute2")
        ip("-n", made[0], "link", "add", "name", "link", "type", "veth", "peer", "name", "link", "netns", made[1])
        for namespace, address in zip(made, ADDRESSES, strict=True):
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "link")
            for device in ("lo", "link"):
                ip("-n", namespace, "link", "set", "dev", device, "up")
        yield hosts
    finally:
        for namespace in made:
            ip("netns", "delete", namespace)
