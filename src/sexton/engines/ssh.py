"""Pilots through the user's own `ssh`. Each host's agent ends when its connection does."""

import os
import shlex

from sexton.engines import Allocation
from sexton.engines.scripts import with_ticket_on_stdin
from sexton.engines.tended import ProcessEngine

# The first value of an option wins, so the user's arguments come before these. Nobody is there to
# type a password, and a host that has vanished must not keep its pilot alive.
_DEFAULTS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=60"]


class Ssh(ProcessEngine):
    def commands(self, allocation: Allocation) -> list[list[str]]:
        request = allocation.request
        ssh = ["ssh", *map(os.fsdecode, request.arguments), *_DEFAULTS, "--"]

        def remote(rank: int) -> str:
            # Set-up lines are for the login shell, which knows `module`. The rest suits any shell.
            text = with_ticket_on_stdin(request, rank)
            return text if request.setup else f"exec /bin/sh -c {shlex.quote(text)}"

        return [[*ssh, host, remote(rank)] for rank, host in enumerate(request.hosts)]
