"""Hosts of their own for workers: network namespaces on a bridge, inside one more namespace."""

import os
import subprocess
from contextlib import contextmanager

SERVER_ADDRESS = "10.0.0.1"
SUBNET = "10.0.0.0/24"
_BRIDGE = "switch"


def in_private_network(command):
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    return ["unshare", "--net", *as_user, *command]


def make_bridge():
    if _ip("-o link show up"):
        raise RuntimeError("This is not a fresh network namespace: use in_private_network()")
    _ip("link set lo up")
    _ip(f"link add {_BRIDGE} address 02:00:00:00:00:01 up type bridge")
    _ip(f"address add {SERVER_ADDRESS}/24 dev {_BRIDGE}")


class Host:
    def __init__(self, url, index, pid):
        self.url = url
        self.address = f"10.0.0.{10 + index}"
        self.prefix = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self.cable = f"cable{index}"

    def unplug(self):
        """Drop all its packets, and tell neither end."""
        _ip(f"link set {self.cable} nomaster")

    def restore(self):
        _ip(f"link set {self.cable} master {_BRIDGE} up")


@contextmanager
def host(server, index):
    url = server.url.set(host=SERVER_ADDRESS, port=server.port, query={})
    hold_open = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(hold_open, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        made = Host(url, index, holder.pid)
        _ip(f"link add {made.cable} type veth peer name eth0 netns {holder.pid}")
        _ip(f"address add {made.address}/24 dev eth0", made.prefix)
        _ip("link set eth0 up", made.prefix)
        made.restore()
        yield made


def _ip(arguments, prefix=()):
    return subprocess.check_output([*prefix, "ip", *arguments.split()])
