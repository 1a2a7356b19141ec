"""The variables in which a pilot's script tells its agents how their environment came about.

An agent's environment mixes what the shell that added the pilot had, what the node added, and what
the set-up lines did. Jobs are to get the last two. Each value is one line, as some schedulers pass
on no more.
"""

import base64
import os
import re
import zlib
from collections.abc import Mapping

CHANGED = "SEXTON_SET_UP"  # the names of the variables that the lines set
WAS = "SEXTON_SET_UP_WAS_"  # with a name after it: the value that the lines changed or unset
LINES = "SEXTON_SET_UP_LINES"
# Checksums of the environment that the pilot was started with. Empty if the node got none of it.
INHERITED = "SEXTON_INHERITED"

_MAX_ENTRIES = 500
_LOAD = re.compile(rb"(?:\b(?:load|add|activate|swap|switch)|(?<![\w/.-])ml)[ \t]+([^;&|\n#<>)]*)")


def checksum(name: bytes, value: bytes) -> str:
    """A value of several lines may not arrive as it was sent, so its name stands for it."""
    text = name if b"\n" in value else b"%s=%s" % (name, value)
    return base64.b32encode(zlib.crc32(text).to_bytes(4)).decode().rstrip("=")


def machine_checksum() -> str:
    return checksum(b"", os.fsencode(os.uname().nodename))


def checksums(env: Mapping[bytes, bytes]) -> str:
    """Of each value, of each entry in a list of directories, and of this machine's name."""
    found = {machine_checksum()}
    for name, value in env.items():
        entries = value.split(b":") if b"/" in value or name.endswith(b"PATH") else []
        found |= {checksum(name, each) for each in (value, *entries[:_MAX_ENTRIES])}
    return ".".join(sorted(found))


def pack(lines: list[bytes]) -> str:
    return base64.b64encode(zlib.compress(b"\n".join(lines))).decode()


def unpack(packed: bytes) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(packed))
    except (ValueError, zlib.error):
        return b""


def loaded_by(text: bytes) -> list[bytes]:
    """What it names in `module load gcc`, `conda activate lab`, `spack load hdf5` and the like."""
    words = (word.strip(b"'\"") for found in _LOAD.findall(text) for word in found.split())
    return [word for word in words if re.fullmatch(rb"[\w/][\w/.+@-]+", word) and word != b"load"]
