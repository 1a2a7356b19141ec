"""Opens the port for remote agents, and writes the file with which they get in."""

import hashlib
import os
import socket
from contextlib import suppress

from sexton.controller.doors import Doors
from sexton.wire.directory import StateDirectory, StateError


def _own_hosts() -> list[str]:
    """Every name and address by which this machine may be known. Nothing is looked up."""
    import psutil

    found = [each for interface in psutil.net_if_addrs().values() for each in interface]
    addresses = [each.address for each in found if each.family == socket.AF_INET]
    addresses.sort(key=lambda address: address.startswith("127."))
    return [os.uname().nodename, *addresses]


def listen(doors: Doors, path: str, host: str, port: int, private_directory: str) -> int:
    """Returns the port. The keys are made once, so agents that have them can always come back."""
    from sexton.wire import tls

    directory = StateDirectory(path)
    keys = directory.read("keys.json", tls.Keys)
    if keys is None:
        keys = tls.new_keys()
        directory.write("keys.json", keys)
    context = tls.context(
        keys.controller, keys.agent.certificate, server=True, private_directory=private_directory
    )
    try:
        port = doors.open_remote(host, port, context)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StateError(f"cannot listen on {host}:{port}: {cause}") from None
    hosts = _own_hosts() if host in ("", "0.0.0.0", "::") else [host]
    service = hashlib.sha256(keys.controller.certificate.encode()).hexdigest()[:16]
    access = tls.Access(service, hosts, port, keys.controller.certificate, keys.agent)
    with suppress(StateError):
        if directory.read("access.json", tls.Access) == access:
            return port
    directory.write("access.json", access)
    return port
