"""Names groups, and checks what their jobs come after, before the first is submitted."""

import os
import re
from _blake2 import blake2b
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import structs

from sexton.model.jobs import AfterGroup, Options
from sexton.protocol import client as cp

_LETTERS = "abcdefghjkmnpqrstuvwxyz234567890"


def new_name(stem: str, identity: object = None) -> str:
    """Work that is resumed gives the same `identity` each time, and so stays one group."""
    if identity is None:
        data = os.urandom(8)
    else:
        data = blake2b(msgspec.msgpack.encode(identity), digest_size=8).digest()
    word = re.search(r"[A-Za-z][\w.+-]{0,30}", stem, re.ASCII)
    return f"{word[0] if word else 'group'}-{''.join(_LETTERS[byte % 32] for byte in data)}"


def _size(ask: Callable[[cp.Query], Any], name: str) -> int:
    return int(ask(cp.ListGroups(name=name))["size"])


def with_sizes(ask: Callable[[cp.Query], Any], options: Options) -> Options:
    """So that all the jobs of one submit wait for the same inputs of each group."""
    sized = (AfterGroup(e.group, _size(ask, e.group), e.must_be_done) for e in options.after_groups)
    return structs.replace(options, after_groups=tuple(sized))


def check_pairs(
    ask: Callable[[cp.Query], Any], options: Options, count: int, is_keyed: bool
) -> None:
    """For `after_each`. Keyed jobs may be in their group already."""
    from sexton.store.state_dir import StateError  # a private pool starts without it

    assert options.after_each and options.group
    size, had = _size(ask, options.after_each), 0
    with suppress(ValueError, StateError):  # it is new
        had = _size(ask, options.group)
    if had + count != size and not (is_keyed and count == size):
        more = f", and {had:,} are in group {options.group} already" * bool(had)
        raise ValueError(
            f"each job is to come after its partner in group {options.after_each}, which has "
            f"{size:,}, but there are {count:,} inputs{more}; give both groups the same inputs"
        )
