"""Made `state`, with the first release of format 1. The sample is never made again.

sudo PYTHONPATH=tests python tests/samples/format-1/make.py
"""

import time

from samples import making


def submit():
    pool = making.connect()

    def sh(script, **options):
        return pool.options(**options).command(script)

    ended = [
        sh("echo out; echo err >&2", key="greeting"),
        sh("exit 3", name="fails", retries=1),
        sh("head -c 70000 /dev/zero | tr '\\0' x", name="large"),
        pool.submit(divmod, 7, 2),
    ]
    for job in ended:
        job.wait()
    running = sh("exec sleep 600", name="running")
    again = sh("test -e /run/boot && exec sleep 600; echo again", name="again", reentrant=True)
    while {running.state, again.state} != {"running"}:
        time.sleep(0.01)
    cancelled = sh("true", name="cancelled")
    cancelled.cancel()
    cancelled.wait()
    queued = sh('echo "$WORD"', name="queued", env={"WORD": "kept"}, priority=2, timeout=600)
    assert sh("echo later", name="waiting", after=[queued]).id == 9


making.main(__file__, submit)
