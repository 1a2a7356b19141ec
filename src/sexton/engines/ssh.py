"""Pilots through the user's own `ssh`. Each host's agent ends when its connection does."""

import os
import pwd
import re
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import msgspec

from sexton.contain import shortage
from sexton.engines import Allocation, EngineError, ssh_script
from sexton.engines.ssh_connection import OVERRIDES, LoginPlan
from sexton.engines.tended import LOGIN_PLAN, ProcessEngine
from sexton.model.pilots import PilotSpec
from sexton.store.state_dir import write_private

# The first value of an option wins, so the user's arguments come before these. Nobody is there to
# type a password, and a host that has vanished must not keep its pilot alive.
_DEFAULTS = (
    "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=60", "-oLogLevel=INFO",
)  # fmt: skip
_FORWARD = re.compile(r"-[46ACgqvXY]*[LRD].*|(-o *)?(Local|Remote|Dynamic)Forward\b.*", re.DOTALL)
# These take no value, and would undo an override.
_UNSUPPORTED = re.compile(r"-[46ACgqtvXY]*[fGMNnsV][46ACfGgMNnqstVvXY]*")
_QUERY_TIMEOUT_S = 5


def _arguments(request: PilotSpec) -> list[str]:
    given = list(map(os.fsdecode, request.arguments))
    for argument in filter(_UNSUPPORTED.fullmatch, given):
        raise EngineError(f"a pilot's ssh cannot run with {argument}; leave that argument out")
    # The forwards of a configuration are for its user's own sessions, which may hold the ports.
    has_forwards = any(map(_FORWARD.fullmatch, given))
    return [*given, *_DEFAULTS, *["-oClearAllForwardings=yes"] * (not has_forwards)]


def _has_jump_host(request: PilotSpec, arguments: list[str]) -> bool:
    with suppress(OSError, subprocess.SubprocessError):  # the login will say what is wrong
        for host in dict.fromkeys(request.hosts):
            shown = shortage.retry(
                subprocess.run,
                ["ssh", "-G", "-oRemoteCommand=none", *arguments, "--", host],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                env=request.env,
                cwd=request.cwd if os.path.isdir(request.cwd) else "/",
                timeout=_QUERY_TIMEOUT_S,
            )
            if "\nproxyjump " in shown.stdout:
                return True
    return False


def _configuration_for_jumps(allocation: Allocation, arguments: list[str]) -> list[str]:
    """ssh runs another ssh for a jump host, and of all its options passes on only the file."""
    home = pwd.getpwuid(os.getuid()).pw_dir
    files = [f"{home}/.ssh/config", "/etc/ssh/ssh_config"]
    for argument, following in pairwise(arguments):
        if argument.startswith("-F"):
            files = [os.path.join(os.fsdecode(allocation.request.cwd), argument[2:] or following)]
    path = f"{allocation.directory}/ssh_config"
    # ssh puts the path in a shell command unquoted, and includes no file that others may write.
    files = [each for each in files if os.path.isfile(each)]
    if re.search(r"[^\w/.+@:,=-]", "".join([path, *files])) or any(
        os.stat(each).st_mode & 0o022 for each in files
    ):
        return []
    text = "ControlMaster no\nControlPersist no\nBatchMode yes\nPermitLocalCommand no\n"
    write_private(path, os.fsencode(text + "".join(f"Include {each}\n" for each in files)))
    return ["-F", path]


def _plan(request: PilotSpec) -> LoginPlan:
    name = None
    files: list[tuple[str, str]] = []
    if request.install:
        from sexton.engines import own_copy

        if (python := "{}.{}".format(*sys.version_info)) != request.python:
            raise EngineError(
                f"the service runs on Python {python}, so it has no copy for {request.python}; "
                "add the pilot with the service's Python"
            )
        name, files = own_copy.find()
    scripts = [ssh_script.for_host(request, rank, name) for rank in range(len(request.hosts))]
    return LoginPlan(request.hosts, scripts, request.tunnel, files)


class Ssh(ProcessEngine):
    def commands(self, allocation: Allocation) -> list[list[str]]:
        request = allocation.request
        arguments = _arguments(request)
        if _has_jump_host(request, arguments):
            arguments += _configuration_for_jumps(allocation, arguments)
        write_private(
            f"{allocation.directory}/{LOGIN_PLAN}", msgspec.msgpack.encode(_plan(request))
        )
        ssh = ["ssh", *OVERRIDES, *arguments, "--"]
        return [[*ssh, host, ssh_script.REMOTE_COMMAND] for host in request.hosts]
