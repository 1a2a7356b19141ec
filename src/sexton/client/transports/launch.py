"""Starts a controller, or another process of ours, from a client."""

import os
import subprocess
from collections.abc import Sequence

from sexton.client.transports.base import new_owner
from sexton.contain import spawn
from sexton.contain.containment import containment
from sexton.contain.process import identify
from sexton.model.nodes import ControllerSettings, NodeSetup

Output = tuple[int, int] | None  # in place of this process's stdout and stderr


def check_containment(setup: NodeSetup | None) -> None:
    """A bad setting is reported here, and not by a process that dies. Raises ValueError."""
    kind = containment(setup.containment if setup else None)
    if setup:
        kind.check_allowed()


def make_private(settings: ControllerSettings) -> int:
    """Ties the controller that gets these settings to this process. Returns the owner's id."""
    spawn.check_interpreter()
    check_containment(settings.setup)
    pid, start = identify(os.getpid())
    settings.client, settings.owner = (pid, start), new_owner()
    return settings.owner


def start(argv: list[str], fds: Sequence[int], output: Output) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=output and output[0],
        stderr=output and output[1],
        pass_fds=fds,
        start_new_session=True,
    )
