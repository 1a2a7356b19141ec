"""What becomes of open pools when their process exits or forks."""

import atexit
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sexton.client.connection import Connection

_links: set["Connection"] = set()
forget = _links.discard


def register(link: "Connection") -> None:
    _links.add(link)
    # A process that multiprocessing forked runs its finalizers, but nothing from `atexit`.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _finish_all, exitpriority=0)


@atexit.register
def _finish_all() -> None:
    """As in the standard library, exit waits for pending jobs; but not after a Ctrl-C.

    Jobs on a service belong to it, and are neither waited for nor cancelled.
    """
    at_prompt = hasattr(sys, "ps1")
    interrupted = not at_prompt and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    links = [link for link in list(_links) if link.backend.private]
    with suppress(KeyboardInterrupt):
        for link in _links.difference(links):
            link.detach()
        if not interrupted:
            for link in links:
                link.shutdown()
            for link in links:
                link.join()
    for link in links:
        link.quit(force=False)
    with suppress(KeyboardInterrupt):
        for link in links:
            link.close(None)


def _after_fork() -> None:
    while _links:
        _links.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
