"""Work for groups. `groups.py WORK RUNNER` prints its figures, as JSON."""

import json
import subprocess
import sys

from peers import timed
from pools import SEXTON
from services import command, median_time, remote, service

from sexton.protocol import client as cp

# A child's peak starts from its parent's size, so a small process starts the listing.
_LIST = f"""
import os, subprocess
listing = subprocess.Popen([{SEXTON!r}, "list", "--csv"], stdout=subprocess.PIPE)
print(sum(1 for _ in listing.stdout), os.wait4(listing.pid, 0)[2].ru_maxrss)
"""


def submit(count):
    command("submit", "--group", "sim", "--range", f"1-{count}", "--", "true", "{}")


def queued(runner):
    """A range on a service with no node, so that all its jobs stay queued."""
    with service("-j0") as controller:
        command("submit", "--", "true")
        before = controller.memory_info().rss
        took = timed(lambda: submit(int(runner.replace(",", ""))))
        growth = controller.memory_info().rss - before
    return {"submit": 1000 * took, "growth": growth / (1 << 20)}


def ended(runner):
    """Every job is cancelled first, so that each has its row in the journal."""
    count = int(runner.replace(",", ""))
    with service("-j0") as controller:
        submit(count)
        command("cancel", "--group", "sim")
        link = remote()
        counting = median_time(lambda: link.ask(cp.ListGroups()), 201)
        before = controller.memory_info().rss
        rows, peak_kib = map(int, subprocess.check_output([sys.executable, "-c", _LIST]).split())
        assert rows == count + 1
        growth = controller.memory_info().rss - before
    return {"counts": 1e6 * counting, "client": peak_kib / 1024, "growth": growth / (1 << 20)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
