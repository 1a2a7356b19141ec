"""Made `state`, a run of sexton 0.1.0 that was killed halfway. The sample is never made again.

sudo PYTHONPATH=tests:RELEASE/src python tests/samples/run-0.1.0/make.py
"""

import os
import time

from samples import making

# Rows 1 and 4 are done, 2 has failed, 3 and 5 are running, and 6 has not begun.
JOB = (
    "[ -e /run/boot ] || exec echo new {1}; "
    "case {1} in 2) false;; [35]) touch /run/{1}; sleep 600;; *) echo old {1};; esac"
)


def submit():
    making.start(f"run -j2 --shell -- '{JOB}' ::: 1 2 3 4 5 6")
    while not os.path.exists("/run/5"):
        time.sleep(0.01)
    time.sleep(1)  # for the starts to be committed


if __name__ == "__main__":
    making.main(__file__, submit)
