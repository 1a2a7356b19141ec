"""Four endless searches for a hash with many leading zeros, stopped once one is good enough."""

import hashlib
import itertools
import time

import sexton


def search(block, start, step):
    best = "g"
    for nonce in itertools.count(start, step):
        digest = hashlib.sha256(block + b"%d" % nonce).hexdigest()
        if digest < best:
            best = digest
            sexton.report((digest, nonce))


with sexton.Pool(4) as pool:
    jobs = [pool.submit(search, b"sexton", start, 4) for start in range(4)]
    while not (good := [job.progress for job in jobs if job.progress and job.progress[0] < "0001"]):
        time.sleep(0.05)
    stopped = sum(job.cancel() for job in jobs)

digest, nonce = min(good)
print(f"{nonce} gives {digest}, and {stopped} searches were stopped")
