"""Machines made of network namespaces: a hub for the controller, and hosts that are wired to it."""

import contextlib
import json
import os
import subprocess

import pytest

from support import cli

HUB = "10.9.9.9"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 and os.environ.get("CI") != "true", reason="only root can make namespaces"
)


class Host:
    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
        stack.enter_context(holder)
        stack.callback(holder.kill)
        assert holder.stdout.readline()
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.run("ip link set lo up")

    def run(self, script):
        argv = [*self.prefix, "sh", "-ec", script]
        return subprocess.check_output(argv, env={"PATH": _PATH}, text=True)


class Network(contextlib.ExitStack):
    def __init__(self, service):
        super().__init__()
        self.service = service
        self.hub = Host(self)
        self.hub.run(f"ip address add {HUB} dev lo")
        self.hosts = {}

    def up(self, flags):
        """Returns the controller's pid. Clients reach it from anywhere, by its Unix socket."""
        argv = [*self.hub.prefix, *cli.words(f"up -j0 --json --listen {HUB}:7170 {flags}")]
        return json.loads(subprocess.check_output(argv, stdin=subprocess.DEVNULL))["controller"][
            "pid"
        ]

    def host(self, name):
        if name not in self.hosts:
            host = self.hosts[name] = Host(self)
            net = f"10.0.{len(self.hosts)}"
            self.hub.run(f"""
                ip link add name to-{name} type veth peer name to-hub netns {host.pid}
                ip address add {net}.1/24 dev to-{name}
                ip link set to-{name} up""")
            host.run(f"""
                ip address add {net}.2/24 dev to-hub
                ip link set to-hub up
                ip route add default via {net}.1""")
        return self.hosts[name]

    def agent(self, name, flags="-j1", **given):
        return self.service.agent(name, flags, prefix=self.host(name).prefix, **given)

    def _ends(self, name):
        """Each with its interface."""
        return [(self.hub, f"to-{name}"), (self.hosts[name], "to-hub")]

    def cut(self, name, deaf=(0, 1)):
        """Packets vanish on arrival: at the hub (0), at the host (1), or at both."""
        for host, interface in [self._ends(name)[each] for each in deaf]:
            chain = f"type filter hook input priority 0; iifname {interface} drop;"
            host.run(f"nft 'table inet cut-{name} {{ chain input {{ {chain} }}; }}'")

    def mend(self, name):
        for host, _ in self._ends(name):
            host.run(f"nft 'add table inet cut-{name}; delete table inet cut-{name}'")

    def throttle(self, name, rate):
        for host, interface in self._ends(name):
            host.run(f"tc qdisc replace dev {interface} root tbf rate {rate} burst 64k limit 1m")


@pytest.fixture
def network(service):
    with Network(service) as network:
        yield network
        for name in network.hosts:
            network.mend(name)
