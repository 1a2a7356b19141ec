"""python tests/simulator SEED | FIRST-LAST

One seed is replayed with its trace. Of a range, the seeds that fail are listed.
"""

import gc
import os
import re
import sys
import time
import traceback

sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

from simulator.world import World  # noqa: E402

PROGRESS = 5000  # seeds


def main(arguments):
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", " ".join(arguments))
    if not match:
        print(__doc__, file=sys.stderr)
        return 2
    if not match[2]:
        World(int(match[1]), show=print).run()
        return 0
    seeds, failed = range(int(match[1]), int(match[2]) + 1), 0
    gc.freeze()
    gc.disable()  # a seed's garbage is all young, and goes in one pass at its end
    began = time.monotonic()
    for count, seed in enumerate(seeds, 1):
        try:
            World(seed).run()
        except Exception as error:
            failed += 1
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            print(f"seed {seed}: {where}: {error!r}", flush=True)
        gc.collect()
        if count % PROGRESS == 0:
            minutes = (time.monotonic() - began) / 60
            print(f"{count:,} seeds in {minutes:.1f} min, {failed:,} failed", flush=True)
    print(f"{failed:,} of {len(seeds):,} seeds failed")
    return 1 if failed else 0


sys.exit(main(sys.argv[1:]))
