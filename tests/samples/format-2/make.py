"""Made `state`, in format 2. Once that format is released, the sample is never made again.

sudo PYTHONPATH=tests python tests/samples/format-2/make.py
"""

import time

from samples import making

FIT = "echo try $SEXTON_ATTEMPT; echo square=$(({1} * {1})) >$SEXTON_RESULT; [ {1} != 2 ]"


def submit():
    pool, sexton = making.connect(), making.command
    sexton(f"submit --group fit --retries 1 --shell -- '{FIT} || [ $MENDED ]' ::: 1 2 3")
    for job in pool.jobs():
        job.wait()
    sexton("retry --failed --env MENDED=1")
    assert pool.job(4).wait() == "done"
    assert list(pool.options(group="mapped").map(abs, [-1, -2])) == [1, 2]
    hold = "'test -e /run/boot && exec sleep 600; true {}'"
    sexton(f"submit --group slow --reentrant --max-running 1 --shell -- {hold} ::: a b")
    sexton("submit --group each --after-each slow --timeout 1m,1h -- echo {} ::: a b")
    sexton("submit --group many --after each --range 1-1000 -- echo {}")
    list(pool.options(group="short").map(abs, range(-2000, 0)))
    pool.options(group="queued", cpus=2).map(abs, range(-100, 0))
    pool.nodes()  # which is answered after those are accepted
    while pool.job(7).state != "running":
        time.sleep(0.01)


making.main(__file__, submit)
