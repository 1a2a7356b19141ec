"""What a module sets in the environment as a call imports it is there in later calls."""

import os

from executor import Pool


def backend(_):
    import bootstrap

    return bootstrap.READY, os.environ.get("PLOT_BACKEND")


with Pool(1) as pool:
    print([pool.submit(backend, n).result() for n in range(3)])
