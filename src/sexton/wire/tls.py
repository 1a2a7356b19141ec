"""Mutual TLS between a controller and its remote agents and clients.

Each state directory has three self-signed certificates: for its controller, its agents and its
clients. Those two trust only the controller's, and it tells them apart by theirs. Nothing is
decoded before the handshake has ended.
"""

import os
import socket
import ssl
import tempfile
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec

from sexton.wire.loop import Callback, Loop
from sexton.wire.stream import ByteStream, Sink, TlsRejected

_RECORD = 1 << 14  # the most that one holds, in bytes


class TlsIdentity(msgspec.Struct):
    certificate: str
    key: str


class Keys(msgspec.Struct):
    controller: TlsIdentity
    agent: TlsIdentity
    client: TlsIdentity | None = None  # version 0.1.0 made none


class _ServiceAccess(msgspec.Struct):
    service: Annotated[str, msgspec.Meta(pattern=r"\A\w{1,64}\Z")]  # it names the spool
    hosts: Annotated[list[str], msgspec.Meta(min_length=1)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    controller_certificate: str


class Access(_ServiceAccess):
    """The contents of `access.json`."""

    agent: TlsIdentity


class ClientAccess(_ServiceAccess):
    """The contents of `client.json`."""

    client: TlsIdentity


_A = TypeVar("_A", Access, ClientAccess)
_ACCESS_FILES = {Access: ("agents", "access.json"), ClientAccess: ("clients", "client.json")}


def new_identity(name: str) -> TlsIdentity:
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    # Valid for good, so that no clock matters. To revoke it, remove the keys.
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 2))
        .not_valid_after(datetime(9999, 12, 31))
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return TlsIdentity(certificate.public_bytes(pem).decode(), secret.decode())


def new_keys() -> Keys:
    return Keys(new_identity("sexton controller"), new_identity("sexton agent"))


def context(
    own: TlsIdentity, trusted: str, *, server: bool, private_directory: str
) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.load_verify_locations(cadata=trusted)
    if server:
        made.num_tickets = 0
    # ssl reads only files. One in memory is safe from a cleaner of temporary folders.
    with suppress(AttributeError, OSError), open(os.memfd_create("key"), "w") as memory:
        memory.write(own.key + own.certificate)
        memory.flush()
        made.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
        return made
    with tempfile.NamedTemporaryFile("w", dir=private_directory) as file:
        file.write(own.key + own.certificate)
        file.flush()
        made.load_cert_chain(file.name)
    return made


def read_access(path: str) -> Access:
    """Raises ValueError."""
    return _read(path, Access)


def read_client_access(path: str) -> ClientAccess:
    """Raises ValueError."""
    return _read(path, ClientAccess)


def _read(path: str, kind: type[_A]) -> _A:
    text, name = "", _ACCESS_FILES[kind][1]
    hint = f"`sexton up --listen` writes one, {name}, in the state directory"
    try:
        with open(path, encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_mode & 0o077 and os.path.isfile(path):
                raise ValueError(f"the access file {path} is open to other users; chmod 600 it")
            return msgspec.json.decode(text := file.read(1 << 20), type=kind)
    except OSError as error:
        raise ValueError(f"cannot read the access file {path}: {error.strerror}; {hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        for other, (whom, _) in _ACCESS_FILES.items():
            with suppress(msgspec.DecodeError):
                msgspec.json.decode(text, type=other)
                remedy = f"use {name}, from the same state directory"
                raise ValueError(f"{path} is the access file for {whom}; {remedy}") from None
        raise ValueError(f"{path} is no access file ({error}); {hint}") from None


class TlsStream(ByteStream):
    def __init__(
        self, loop: Loop, sock: socket.socket, tls: ssl.SSLContext, received: Sink, ended: Callback
    ) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(loop, sock, self._decrypt, ended)
        self._take = received
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        server = tls.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = tls.wrap_bio(self._in, self._out, server_side=server)
        self._plain = bytearray()
        self._early: bytearray | None = bytearray()  # what was written before the handshake ended
        self._decrypt(bytearray())

    def peer_certificate(self) -> bytes | None:
        """As DER, once the handshake has ended."""
        return self._tls.getpeercert(binary_form=True)

    def write(self, data: bytes) -> None:
        if self._early is not None:
            self._early += data
        elif not self.closed:
            self._tls.write(data)
            super().write(self._out.read())

    def _decrypt(self, buffer: bytearray) -> None:
        self._in.write(buffer)
        buffer.clear()
        try:
            if self._early is not None:
                self._tls.do_handshake()
                early, self._early = self._early, None
                self._tls.write(early)
            # It stops short of the read that would only raise, which costs as much as any other.
            while (self._in.pending or self._tls.pending()) and (data := self._tls.read(_RECORD)):
                self._plain += data
        except ssl.SSLWantReadError:
            pass
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError) as error:
            self.error = error
        except ssl.SSLError as error:
            self.error = TlsRejected(getattr(error, "reason", error))
        if self._out.pending:
            super().write(self._out.read())
        if self.error:
            self.flush()
            self.close()
            self._ended()
        elif self._plain:
            self._take(self._plain)
