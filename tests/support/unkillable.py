"""Makes a process that SIGKILL cannot end: one of another user."""

import os

import pytest

SLEEP = "sleep 600"
NOBODY = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups"]
# Python may be installed where only root can read.
MAY_READ = ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]
# Root without CAP_KILL cannot signal a process of another user.
MAY_NOT_KILL = ["setpriv", "--bounding-set", "-kill", "--inh-caps", "-kill"]
UNKILLABLE = [*NOBODY, *SLEEP.split()]

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 and os.environ.get("CI") != "true",
    reason="only root can start a process of another user",
)
