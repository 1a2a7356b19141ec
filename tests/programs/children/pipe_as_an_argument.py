"""One end of a Pipe either works as an argument or is refused as unpicklable."""

import multiprocessing

from executor import Pool


def report(end):
    end.send("half way")


ours, theirs = multiprocessing.Pipe()
with Pool(1) as pool:
    error = pool.submit(report, theirs).exception()
    print("pickle" in str(error) if error else ours.poll() and ours.recv() == "half way")
