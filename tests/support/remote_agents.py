"""What the tests of remote agents share."""

import os
import signal
import sys

from support import cli, procs

LISTEN = "-j0 --listen 127.0.0.1:0"


def patched(statement):
    """A prefix that runs the statement, and then the command line in the same process."""
    program = f"""
import sys
from sexton.agent import agent
from sexton.cli.main import main
from sexton.contain import rundir
{statement}
del sys.argv[1:{len(cli.COMMAND) + 1}]
main()"""
    return [sys.executable, "-c", program]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    procs.until(lambda: not procs.alive(pid))


def end_of(service, job_id):
    cli.sexton(f"wait {job_id}")
    job = service.job(job_id)
    return job["state"], job["reason"], job["attempts"]
