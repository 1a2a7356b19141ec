"""Gives a pool its connection to a service, on this machine or on another."""

from sexton.client.connection import Connection
from sexton.client.transports.base import new_owner
from sexton.client.transports.endpoint import Endpoint, GivenPath
from sexton.client.transports.service import ServiceTransport
from sexton.store.state_dir import NoService, StateError


def open_connection(state: GivenPath, access: GivenPath) -> Connection:
    endpoint = Endpoint.chosen(state, access)
    try:
        sock = endpoint.dial()
    except StateError as error:
        if endpoint.directory and not isinstance(error, NoService):
            raise
        raise ConnectionError(str(error)) from None
    if endpoint.dialer:
        from sexton.client.remote import RemoteConnection
        from sexton.client.transports.tls import TlsTransport

        return RemoteConnection(TlsTransport(endpoint.dialer, sock, new_owner(), endpoint.place))
    assert endpoint.directory
    return Connection(ServiceTransport(endpoint.directory, sock, new_owner()))
