"""The first line on every connection, which any version of sexton can read."""

import re

from sexton.wire.frames import BadFrame

VERSION = "0.2.0"
# Rises with any change to the messages. Both sides must have the same.
PROTOCOL = 2
IN_DOUBT = "the controller died before it answered, so this may or may not have been done"
_MAX_BYTES = 100


class Mismatch(BadFrame):
    """Its text is for the user."""

    def __init__(self, protocol: int, version: str, role: str) -> None:
        hint = "; `sexton down` stops a service of any version" * (role == "controller")
        super().__init__(
            f"the {role} is sexton {version} (protocol {protocol}), but this is sexton {VERSION} "
            f"(protocol {PROTOCOL}); run the same version on both sides{hint}"
        )
        self.protocol = protocol


def line(role: str) -> bytes:
    return f"sexton {PROTOCOL} {VERSION} {role}\n".encode()


def take(buffer: bytearray) -> str | None:
    """Returns the other side's role, or None if its line is not yet whole."""
    end = buffer.find(b"\n", 0, _MAX_BYTES)
    if end < 0 and len(buffer) < _MAX_BYTES:
        return None
    found = re.fullmatch(rb"sexton (\d+) ([!-~]+) ([a-z]+)", bytes(buffer[: max(end, 0)]))
    if not found:
        raise BadFrame("the other side is not sexton")
    protocol, version, role = (each.decode() for each in found.groups())
    if int(protocol) != PROTOCOL:
        raise Mismatch(int(protocol), version, role)
    del buffer[: end + 1]
    return role
