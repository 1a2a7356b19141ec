"""The umask and a resource limit that the script set hold in calls."""

import os
import resource

from executor import Pool

os.umask(0o027)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def describe():
    os.mkdir("made")
    return oct(os.stat("made").st_mode), resource.getrlimit(resource.RLIMIT_FSIZE)[0]


with Pool(1) as pool:
    print(pool.submit(describe).result())
