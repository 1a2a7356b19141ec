"""Opens the port for remote agents and clients, and writes the files with which they get in."""

import hashlib
import os
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress

from sexton.store.state_dir import StateDirectory, StateError
from sexton.wire import tls

# Takes a host, a port or 0, and the keys. Returns the port, or raises OSError.
OpenPort = Callable[[str, int, ssl.SSLContext], int]
# The same, for a port that clients may use too. It also takes the role of each certificate.
_OpenSharedPort = Callable[[str, int, ssl.SSLContext, Mapping[bytes, str]], int]


def _hosts_for(host: str) -> list[str]:
    """Every name and address by which a listener on it may be known. Nothing is looked up."""
    if host not in ("", "0.0.0.0", "::"):
        return [host]
    import psutil

    found = [each for interface in psutil.net_if_addrs().values() for each in interface]
    addresses = [each.address for each in found if each.family == socket.AF_INET]
    addresses.sort(key=lambda address: address.startswith("127."))
    return [os.uname().nodename, *addresses]


def keys_of(directory: StateDirectory) -> tls.Keys:
    """They are made once, so agents that have them can always come back."""
    keys = directory.read("keys.json", tls.Keys)
    if keys is None:
        keys = tls.new_keys()
        directory.write("keys.json", keys)
    return keys


def service_id(keys: tls.Keys) -> str:
    return hashlib.sha256(keys.controller.certificate.encode()).hexdigest()[:16]


def access_for(keys: tls.Keys, host: str, port: int) -> tls.Access:
    hosts = _hosts_for(host)
    return tls.Access(service_id(keys), hosts, port, keys.controller.certificate, keys.agent)


def context(keys: tls.Keys, private_directory: str) -> ssl.SSLContext:
    trusted = keys.agent.certificate
    return tls.context(keys.controller, trusted, server=True, private_directory=private_directory)


def listen(
    open_port: _OpenSharedPort, path: str, host: str, port: int, private_directory: str
) -> int:
    """Returns the port."""
    directory = StateDirectory(path)
    keys = keys_of(directory)
    if keys.client is None:
        keys.client = tls.new_identity("sexton client")
        directory.write("keys.json", keys)
    trusting_both = context(keys, private_directory)
    trusting_both.load_verify_locations(cadata=keys.client.certificate)
    identities = {"agent": keys.agent, "client": keys.client}
    roles = {ssl.PEM_cert_to_DER_cert(each.certificate): role for role, each in identities.items()}
    try:
        port = open_port(host, port, trusting_both, roles)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StateError(f"cannot listen on {host}:{port}: {cause}") from None
    agents = access_for(keys, host, port)
    _update(directory, "access.json", agents)
    where = agents.service, agents.hosts, port, agents.controller_certificate
    _update(directory, "client.json", tls.ClientAccess(*where, keys.client))
    return port


def _update(directory: StateDirectory, name: str, access: tls.Access | tls.ClientAccess) -> None:
    """One that is right is left alone, so that a service can start on a full disk."""
    with suppress(StateError, OSError):
        is_private = not os.stat(f"{directory.path}/{name}").st_mode & 0o077
        if is_private and directory.read(name, type(access)) == access:
            return
    directory.write(name, access)
